import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from isolate import PolicyError
from isolate.cli.images import images as command
from isolate.images import inventory, resolve
from isolate.images.store import Store
from tests import census
from tests.support import archives, images
from tests.waiting import eventually

PULL = [sys.executable, "-c", "from isolate.cli.images import images; images()", "pull"]


def saying(text):
    return archives.docker_files([archives.tar(archives.file("hello", text.encode()))])


def hello(reference):
    with contextlib.ExitStack() as cleanup:
        return (resolve(reference, cleanup).root / "hello").read_text()


def cli(*args):
    result = CliRunner().invoke(command, [str(arg) for arg in args], catch_exceptions=False)
    return result.exit_code, result.output


def test_an_archive_is_read_again_only_when_it_looks_changed(pack):
    path = pack(saying("one"))
    assert hello(path) == "one"
    mtime = path.stat().st_mtime_ns
    archives.write(path, saying("two"))
    os.utime(path, ns=(mtime, mtime))
    assert hello(path) == "one"
    os.utime(path, ns=(mtime, mtime + 10**9))
    assert hello(path) == "two"


def test_a_cached_image_is_found_by_its_id(pack, cleanup):
    image = resolve(pack(saying("one")), cleanup)
    assert resolve(image.digest, cleanup) == resolve(image.digest[7:19], cleanup) == image


def test_prune_spares_an_image_until_it_is_released(pack):
    hello(pack(saying("idle")))
    with contextlib.ExitStack() as cleanup:
        image = resolve(pack(saying("busy")), cleanup)
        removed, in_use = inventory.prune()
        assert (len(removed), [item.digest for item in in_use]) == (1, [image.digest])
        assert (image.root / "hello").read_text() == "busy"
    inventory.prune()
    assert [Store().contents(part) for part in ("sha256", "names", "work")] == [[], [], []]


def test_resolving_and_pruning_at_once(pack):
    paths = [pack(saying("same")) for _ in range(2)]
    with ThreadPoolExecutor(6) as pool:
        users = [pool.submit(lambda path=path: {hello(path) for _ in range(60)}) for path in paths * 2]

        def prune():
            while not all(user.done() for user in users):
                inventory.prune()

        pruners = [pool.submit(prune) for _ in range(2)]
    assert [user.result() for user in users] == [{"same"}] * 4
    assert [pruner.result() for pruner in pruners] == [None, None]


@pytest.mark.parametrize("then", ["prune", "resolve"])
def test_a_killed_pull_leaves_no_image(cache, cleanup, then):
    path = images.archive("python")
    with subprocess.Popen([*PULL, path]) as process:
        assert eventually(lambda: list(cache.glob("images/*/work/*/image/root/*")))
        process.kill()
    assert inventory.list_images() == []
    assert Store().contents("work")
    if then == "prune":
        inventory.prune()
    else:
        assert (resolve(path, cleanup).root / "etc/group").exists()
    assert Store().contents("work") == []


@pytest.mark.parametrize("damage", [os.unlink, lambda path: path.write_text("")])
def test_a_damaged_image_is_reported_and_prune_repairs_it(pack, cache, damage):
    path = pack(saying("one"))
    hello(path)
    damage(next(cache.glob("images/*/sha256/*/image.json")))
    with pytest.raises(PolicyError, match=r"damaged.*prune"):
        hello(path)
    inventory.prune()
    assert hello(path) == "one"


def test_no_descriptor_stays_open(pack):
    bad = pack(archives.oci_files([archives.tar(archives.file("a/b"), archives.file("a/b/c"))]))
    before = census.open_files().keys()
    hello(pack(saying("one")))
    with pytest.raises(PolicyError):
        hello(bad)
    assert census.open_files().keys() <= before


def test_progress_goes_only_to_a_terminal(pack):
    assert subprocess.run([*PULL, pack(saying("one"))], capture_output=True, check=True).stderr == b""
    ours, theirs = os.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        subprocess.run([*PULL, pack(saying("two"))], stderr=terminal, check=True)
        assert b"layer 1 of 1" in screen.read(4096)


def test_the_commands(pack):
    path = pack(saying("one"))
    old = cli("pull", path)[1].strip()
    archives.write(path, saying("two"))
    new = cli("pull", path)[1].strip()
    rows = json.loads(cli("list", "--json")[1])
    assert {row["digest"]: row["references"] for row in rows} == {old: [], new: [str(path)]}
    assert all(row["size"] > 0 for row in rows)
    assert f"Removed  {old[7:19]}" in cli("prune", "--unreferenced")[1]
    assert [line.split()[0] for line in cli("list")[1].splitlines()] == ["ID", new[7:19]]
    cli("prune")
    assert cli("list", "--json") == (0, "[]\n")


def test_what_cannot_be_pulled(pack, tmp_path):
    with pytest.raises(PolicyError, match="is a root directory"):
        cli("pull", tmp_path)
    with pytest.raises(PolicyError, match="cannot come from the registry"):
        cli("pull", "--from", "registry", pack(saying("one")))
