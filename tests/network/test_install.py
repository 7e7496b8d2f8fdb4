import asyncio
import io
import json
import os
import tarfile
import threading

import pytest

from isolate import AsyncSandbox, InstallError, Limits, PolicyError
from isolate.packages.target import Target
from isolate.session.drivers.in_thread import run_blocking
from isolate.session.installs.resolver import Resolver
from tests.waiting import seconds

FACTS = {
    "executable": "/usr/bin/python3",
    "implementation": "cpython",
    "version": "3.9.1",
    "machine": "aarch64",
    "libc": "musl 1.2",
    "installed": {},
}


def listing(sb):
    return sb.shell("cd /.isolate/packages; find . -type f -exec md5sum {} + -o -print | sort").check().stdout


@pytest.mark.parametrize(
    "requirement",
    [
        *(
            "-e .",
            "--index-url=http://a.test",
            "-r",
            "./a",
            "/tmp/a",
            "a/b",
            ".",
            "",
            "a b",
            "a\n-e .",
            ["a"],
        ),
        *(
            "a.whl",
            "a.tar.gz[x]",
            "a===../../x",
            "a @ https://me:hunter2@a.test/a.whl",
            "git+https://a.test/a",
        ),
    ],
)
def test_options_paths_and_urls_are_refused(sb, index, requirement):
    with pytest.raises(PolicyError, match="by name") as caught:
        sb.install("fine", requirement)
    assert "hunter2" not in str(caught.value)
    assert index.server.seen == []


def test_progress_the_cache_and_privacy(make, index, capsys):
    index.add("tool", "1.0")
    first, second, lines = make(), make(env={"PYTHONPATH": "/workspace/src"}, syscalls="strict"), []
    first.install("tool")
    assert "Collecting tool" in capsys.readouterr().err
    assert not second.run("import tool").ok
    second.install("tool", on_progress=lines.append)
    assert second.run("import tool").ok
    assert lines[-1] == "Installing tool 1.0\n"
    assert index.downloads() == ["tool-1.0-py3-none-any.whl"]
    assert set(os.listdir(os.environ["ISOLATE_CACHE"])) == {"etc", "wheels"}


def test_what_the_guest_has_is_kept_unless_more_is_asked_of_it(make, index):
    index.add("attrs", "99.0", {"attrs_too.py": ""}, extras=["more"], requires=['base; extra == "more"'])
    index.add("base", "1.0")
    index.add("tool", "1.0", requires=["attrs"])
    sb = make()
    assert sb.install("tool") == {"tool": "1.0"}
    assert sb.install("tool", "attrs[more]") == {"attrs": "99.0", "base": "1.0"}


def test_an_upgrade_leaves_nothing_of_the_old_version_and_path_files_are_read(make, index):
    index.add("tool", "1.0", {"tool/__init__.py": "", "tool/old/x.py": ""}, scripts="old = tool:main")
    index.add("tool", "2.0", {"tool.pth": "inner\n", "inner/deep.py": "", "tool/__init__.py": ""})
    sb = make()
    sb.install("tool<2")
    sb.run("1")
    assert sb.install("tool>=2") == {"tool": "2.0"}
    assert "old" not in listing(sb)
    assert "1.0" not in listing(sb)
    sb.run("import deep").check()
    sb.run("import deep", fresh=True).check()
    sb.exec(["python", "-c", "import deep"]).check()


def test_a_failure_changes_nothing_and_says_why(make, index):
    index.add("base", "1.0")
    index.add("base", "2.0", {"base.py": "", "taken": ""})
    index.add("clash", "1.0", requires=["base>=3"])
    index.add("large", "1.0", {"large.py": "#" * (9 << 20)})
    index.add("snug", "1.0", {"snug.py": "#" * (3 << 20)})
    index.add("astray", "1.0", {"../../astray.py": ""})
    sb = make(limits=Limits(disk="8MiB"))
    sb.install("base==1.0")
    sb.shell("mkdir -p /.isolate/packages/taken/x; head -c 6M /dev/zero > filler").check()
    before = listing(sb)
    for requirement, words in {
        "clash": "base>=3",
        "large": "would not fit",
        "snug": "No space left",
        "astray": "cannot unpack",
        "base==2.0": "Is a directory",
    }.items():
        with pytest.raises(InstallError, match=words):
            sb.install(requirement, on_progress=None)
        assert listing(sb) == before


@pytest.mark.parametrize("requirement", ["source", "pointer"])
def test_nothing_is_built_on_the_host(sb, index, tmp_path, requirement):
    canary, content = tmp_path / "built", io.BytesIO()
    files = {
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        "backend.py": f"open({str(canary)!r}, 'w')",
    }
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"source-1.0/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    index.publish("source", "source-1.0.tar.gz", content.getvalue())
    index.add("pointer", "1.0", requires=[f"source @ {index.url}/source-1.0.tar.gz"])
    with pytest.raises(InstallError, match=r"No matching distribution|builds nothing"):
        sb.install(requirement)
    assert not canary.exists()


def test_a_wheel_that_is_required_by_its_url_is_refused(sb, index):
    index.add("base", "1.0")
    index.add("pointer", "1.0", requires=[f"base @ {index.url}/base-1.0-py3-none-any.whl"])
    with pytest.raises(InstallError, match="required by its URL"):
        sb.install("pointer")


def test_wheels_and_markers_follow_the_guests_python(index, tmp_path):
    index.add("old", "1.0")
    for version, tag in enumerate(
        ("cp39-cp39-musllinux_1_1", "cp39-cp39-manylinux2014", "cp311-cp311-musllinux_1_1")
    ):
        requires = ['old; python_version < "3.10"', 'absent; platform_machine == "x86_64"']
        index.add("native", f"{version}.0", tag=f"{tag}_aarch64", requires=requires)
    resolver = Resolver(Target.parse(json.dumps(FACTS).encode()), tmp_path, None, None)
    wheels = run_blocking(resolver.resolve(["native"]))
    assert {wheel.name: wheel.version for wheel in wheels} == {"native": "0.0", "old": "1.0"}


@pytest.mark.parametrize("name", FACTS)
@pytest.mark.parametrize("value", ["--index-url=x", "3.9.1\n", None, 3])
def test_what_the_guest_says_of_itself_has_to_be_well_formed(name, value):
    with pytest.raises(InstallError):
        Target.parse(json.dumps({**FACTS, name: value}).encode())


def test_odd_names_of_installed_packages_are_dropped():
    installed = {"fine": "1.0.post1", "../up": "1", "a": "1\nRequires-Dist: x", "b": "1/..", "c": 1}
    assert Target.parse(json.dumps({**FACTS, "installed": installed}).encode()).installed == {
        "fine": "1.0.post1"
    }


def test_installs_take_turns_and_one_that_hangs_can_be_ended(backend, index):
    index.add("one", "1.0")
    index.add("two", "1.0", requires=["one"])
    asked, over = threading.Event(), threading.Event()
    index.server.routes["/simple/slow/"] = lambda request: (asked.set(), over.wait(seconds(60)))

    async def main():
        async with AsyncSandbox(backend) as sb:
            with pytest.raises(InstallError, match="timeout"):
                await sb.install("slow", timeout=0.1)
            hung = asyncio.create_task(sb.install("slow"))
            assert await asyncio.to_thread(asked.wait, seconds(30))
            hung.cancel()
            return await asyncio.gather(sb.install("one"), sb.install("two"))

    assert asyncio.run(main()) == [{"one": "1.0"}, {"two": "1.0"}]
    over.set()
