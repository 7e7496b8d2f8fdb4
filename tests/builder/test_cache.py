"""The cache of steps, and the commands around it."""

import os
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from isolate import BuildError, Network, Sandbox
from isolate.backends import Container, Process
from isolate.cli import main
from isolate.images import config_of, inventory, resolve
from isolate.images.build_cache import BuildCache
from isolate.images.draft import Draft
from isolate.images.packing import Item, LayerWriter
from tests.support import engines, images
from tests.support.programs import require

from .project import Project, file

TEXT = "FROM base\nCOPY a.txt /\nCOPY src /src\nCOPY b.txt /\n"


def isolate(*arguments, code=0, **options):
    done = CliRunner().invoke(main, list(map(str, arguments)), **options)
    assert done.exit_code == code, (done.output, done.exception)
    return done


def test_a_step_is_done_again_only_after_a_change_to_what_it_reads(project):
    first = project.build(TEXT)
    os.utime(project.context / "a.txt", (1, 1))
    (project.context / "src/lib/util.o").write_text("ignored")
    assert (project.build(TEXT), project.cached) == (first, [2, 3, 4])
    for change in (lambda path: path.write_text("new"), lambda path: path.chmod(0o600), Path.unlink):
        change(project.context / "src/lib/util.c")
        assert (project.build(TEXT) != first, project.cached) == (True, [2])
    project.build(TEXT, cache=False)
    assert project.cached == []


def test_no_step_is_taken_from_a_build_with_another_network_or_backend(project):
    class Other(Process):
        name = "other"

    project.build(TEXT)
    for network in Network(["a.test"]), Network(["a.test"], {"a.test": "127.0.0.1"}):
        project.build(TEXT, network=network)
        assert project.cached == []
    project.backend = Other()
    project.build(TEXT)
    assert project.cached == []


@pytest.mark.parametrize(
    ("flags", "arguments", "is_shared"),
    [
        ("", {}, True),
        ("--mount=type=cache,target=/c", {}, False),
        ("--mount=type=secret,id=pip", {"secrets": {"pip": "settings"}}, False),
        ("", {"args": {"https_proxy": "elsewhere"}}, False),
    ],
)
def test_what_a_key_leaves_out_reaches_no_other_context(project, tmp_path, flags, arguments, is_shared):
    text, other = f"FROM base\nRUN {flags} true\n", Project(tmp_path / "other")
    for builder in project, project, other:
        builder.build(text, **arguments)
    assert (project.cached, other.cached) == ([2], [2] * is_shared)


def test_a_file_that_changes_during_the_build_is_not_cached_as_the_old_one(project):
    (project.context / "a.txt").write_text("before")
    begin = BuildCache.begin

    def begin_late(*given):
        (project.context / "a.txt").write_text("after!")
        return begin(*given)

    with (
        mock.patch.object(BuildCache, "begin", begin_late),
        pytest.raises(BuildError, match="changed during"),
    ):
        project.build(TEXT)
    (project.context / "a.txt").write_text("before")
    assert project.changes(TEXT)["/a.txt"] == file("before")


def test_a_damaged_layer_is_noticed_and_made_again(project):
    (project.context / "a.txt").write_text("to be damaged")
    project.build(TEXT)
    for layer in Path(BuildCache().path).glob("sha256/*/layer.tar"):
        layer.write_bytes(layer.read_bytes().replace(b"to be damaged", b"is now broken"))
    with pytest.raises(BuildError, match="damaged"):
        project.build(f"{TEXT}LABEL new=1")
    assert project.changes(f"{TEXT}LABEL new=1")["/a.txt"] == file("to be damaged")


def test_a_cache_mount_that_a_guest_reported_as_a_link_is_not_followed(project, tmp_path):
    project.build("FROM base\nRUN --mount=type=cache,target=/linked true")
    [entry] = [entry for entry in BuildCache().listings() if entry.references == ("cache mount /linked",)]
    with Path(BuildCache().directory(entry.digest), "layer.tar").open("wb") as layer:
        writer = LayerWriter(layer)
        writer.add(Item("/mount", "directory"))
        writer.add(Item("/mount", "link", target=str(tmp_path)))
        writer.finish()
    with pytest.raises(BuildError, match="has become a link"):
        project.build("FROM base\nRUN --mount=type=cache,target=/linked,ro true")


def test_a_short_id_does_not_name_the_files_of_a_build_in_progress(project):
    with ExitStack() as cleanup, Draft(None, cleanup).shown() as image:
        assert resolve(image.digest, cleanup).root == image.root
        # No engine is asked.
        with (
            mock.patch("isolate.host.engine.connect", side_effect=LookupError("not cached")),
            pytest.raises(LookupError, match="not cached"),
        ):
            project.build("FROM base\nCOPY --from=000000000000 / /taken")


def test_a_secret_that_a_step_prints_is_in_neither_progress_nor_the_error(project):
    text = "FROM base\nRUN --mount=type=secret,id=key cat /run/secrets/key; false"
    with pytest.raises(BuildError) as caught:
        project.build(text, secrets={"key": "first canary\nsecond canary\n"})
    assert (project.lines[-2:], caught.value.output) == (["  | ***"] * 2, "***\n***\n")
    assert "canary" not in str(caught.value)


def test_the_commands_build_tag_and_prune(project, monkeypatch):
    monkeypatch.setenv("OURS", "passed")
    project.write(f"{TEXT}ARG OURS\nLABEL ours=$OURS\n")
    done = isolate("build", project.context, "-t", "app", "--build-arg", "OURS", "--label", "a=b")
    assert "[2/6] COPY a.txt /" in done.stderr
    assert isolate("images", "tag", "app", "second:1").stdout == done.stdout
    assert config_of("second:1")["Labels"] == {"ours": "passed", "a": "b"}
    assert ("COPY src /src",) in [step.references for step in BuildCache().listings()]
    isolate("images", "prune", "--steps")
    assert not BuildCache().listings()
    assert done.stdout.strip() in [image.digest for image in inventory.list_images()]
    failed = isolate("build", project.context, "-f", "-", input="FROM base\nCOPY missing /", code=1)
    assert "<Dockerfile>:2: COPY failed" in failed.stderr


@pytest.mark.parametrize("flags", [[], ["--quiet"]])
def test_the_command_shows_a_failed_steps_output_once(project, flags):
    failed = isolate("build", project.write("FROM base\nRUN echo $((111 * 7))x; exit 3"), *flags, code=1)
    assert (failed.stderr.count("777x"), "exit code 3" in failed.stderr) == (1, True)


def test_podman_loads_an_export_and_so_does_isolate(project):
    text = 'FROM base\nCOPY --chown=5:6 --chmod=4750 a.txt /\nCMD ["stat", "-c", "%u:%g %a", "/a.txt"]\n'
    project.build(text, tag="localhost/app:1")
    with engines.home() as home:
        isolate("images", "export", "localhost/app:1", home.path / "app.tar")
        assert config_of(home.path / "app.tar")["Env"] == [images.PATH]
        (home.path / "app.tar").chmod(0o644)
        for words in "load -q -i app.tar", "run --rm --pull=never --network=none localhost/app:1":
            said = subprocess.check_output(
                home.command(require("podman"), *words.split()), env=home.env, text=True
            )
    assert said == "5:6 4750\n"


@pytest.mark.skipif(os.geteuid() == 0, reason="a rootless engine takes only its owner's programs")
def test_a_remote_engine_is_sent_a_built_image_and_asks_no_registry(project):
    # Were the name pulled, it would be from a port of this machine that the test holds shut.
    with socket.socket() as shut, engines.running("podman") as engine:
        shut.bind(("127.0.0.1", 0))
        name = f"127.0.0.1:{shut.getsockname()[1]}/app"
        for image in project.build(TEXT, tag=name), name:
            with Sandbox(Container(engine=engine.url, remote=True), image=image) as sandbox:
                assert sandbox.files.read_text("/b.txt") == "b\n"
