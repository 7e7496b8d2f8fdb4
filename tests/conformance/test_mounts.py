import os
import subprocess
import sys

import pytest

from isolate import Limits, Mount, PolicyError, Sandbox
from tests.host import contents, output_of, own_python, plant, succeeding, token


def test_the_three_modes_for_trees_and_single_files(make, tmp_path):
    modes = ("ro", "copy", "rw")
    files = {"dir/file": "old", "doomed": ""}
    trees = {mode: plant(tmp_path / mode, files) for mode in modes}
    singles = plant(tmp_path / "singles", dict.fromkeys(modes, "old"))
    for tree in trees.values():
        tree.chmod(0o700)
        (tree / "dir/file").chmod(0o600)
    sb = make(
        mounts=[
            *(Mount(trees[mode], f"/{mode}", mode) for mode in modes),
            *(Mount(singles / mode, f"/workspace/{mode}.txt", mode) for mode in modes),
            Mount(trees["ro"]),
        ]
    )
    read = sb.shell(f"cat /{{ro,copy,rw}}/dir/file {{ro,copy,rw}}.txt {trees['ro']}/dir/file")
    assert read.stdout == "old" * 7
    owners = sb.shell("stat -c %U:%G /{ro,copy,rw}/{.,dir/file} {ro,copy,rw}.txt").check().stdout
    assert set(owners.split()) == {"sandbox:sandbox"}

    edits = ["printf new > /{}/dir/file", "rm /{}/doomed", "mv /{0}/dir /{0}/moved", "mkdir /{}/made"]
    edits += ["touch /{}/made/file", "chmod 750 /{}", "printf new > {}.txt"]
    tried = {mode: [edit.format(mode) for edit in edits] for mode in modes}
    assert succeeding(sb, tried["ro"] + tried["copy"] + tried["rw"]) == tried["copy"] + tried["rw"]
    sb.sync()
    assert contents(trees["ro"]) == contents(trees["copy"]) == files
    assert contents(trees["rw"]) == {"moved/file": "new", "made/file": ""}
    assert contents(singles) == {"ro": "old", "copy": "old", "rw": "new"}
    made = (trees["rw"] / "made/file").stat()
    assert (made.st_uid, made.st_gid) == (os.geteuid(), os.getegid())

    for mode in ("copy", "rw"):
        plant(trees[mode], {"later": mode})
    sb.sync()
    assert sb.shell("cat /{copy,rw}/later").stdout == "rw"


def test_nested_mounts_keep_their_own_modes(make, tmp_path):
    outer = plant(tmp_path / "outer", {"a/locked/covered": "", "a/scratch/covered": "", "open/covered": ""})
    locked, scratch, opened, tmp = (plant(tmp_path / name, {"file": name}) for name in ("l", "s", "o", "t"))
    # No mount may cover the caller's Python, and a checkout's venv may lie in either of these.
    shared = "/var/tmp" if os.path.realpath(sys.prefix).startswith("/tmp/") else "/tmp"
    sb = make(
        mounts=[
            Mount(locked, "/rw/a/locked"),
            Mount(scratch, "/rw/a/scratch", "copy"),
            Mount(outer, "/rw", "rw"),
            Mount(outer, "/ro"),
            Mount(opened, "/ro/open", "rw"),
            Mount(outer, "/copy", "copy"),
            Mount(locked, "/copy/new/locked"),
            Mount(tmp, shared, "rw"),
        ]
    )
    assert sb.shell(f"cat /rw/a/*/* /ro/open/* /copy/new/locked/* {shared}/*").stdout == "lsolt"
    allowed = [f"touch {path}/new" for path in ("/rw/a", "/rw/a/scratch", "/ro/open", "/copy/new", shared)]
    denied = ["touch /rw/a/locked/new", "touch /ro/new", "touch /copy/new/locked/new", "mv /rw/a /rw/b"]
    assert succeeding(sb, allowed + denied) == allowed
    assert [(path / "new").exists() for path in (locked, scratch, opened, tmp)] == [False, False, True, True]


@pytest.mark.parametrize("mode", ["ro", "copy", "rw"])
@pytest.mark.filterwarnings("ignore:mounts.exclude. 'absent'")
def test_exclude_and_readonly(make, tmp_path, mode):
    secret = token()
    hidden = dict.fromkeys((".env", "keys/id", "a/b/.x.pem", "target", "conf/sub/key", "app/.env"), secret)
    files = {**hidden, ".git/hooks/hook": "hook", ".git/HEAD": "", "conf/x": "", "LICENSE": "", "app/x": ""}
    project = plant(tmp_path / "project", files)
    (project / "link").symlink_to("target")
    exclude = [".env", "keys", "**/*.pem", "link", "conf/sub/key", "app/.env", "absent"]
    sb = make(
        mounts=[
            Mount(project, "/project", mode, exclude, readonly=[".git/hooks", "conf", "LIC*"]),
            Mount(project / "app", "/project/app", mode),
            Mount(project, "/control"),
        ],
        workdir="/project",
    )
    assert len(sb.exec(["grep", "-rl", secret, "/control"]).stdout.split()) == len(hidden)
    assert sb.files.read_text(".git/hooks/hook") == "hook"
    denied = ["echo x > .git/hooks/hook", "touch .git/hooks/new", "chmod +x .git/hooks/hook", "rm LICENSE"]
    denied += ["mv .git/hooks .git/old", "echo x > LICENSE", "touch conf/new", "ln .git/hooks/hook alias"]
    allowed = [] if mode == "ro" else ["touch .git/HEAD app/x"]
    assert succeeding(sb, denied + allowed) == allowed
    # A copy may be rearranged. The host's own files must stay where they are.
    sb.shell("mv .git old; mv a z; mv .env env; mv keys k; echo x > .env; touch keys/new; rm -rf keys")
    assert sb.exec(["grep", "-Rl", secret, "/project"]).stdout == ""
    assert contents(project) == files


def test_no_set_id_file_reaches_the_host(make, tmp_path):
    sb = make(mounts=[Mount(tmp_path, "/out", "rw")], workdir="/out")
    code = """
import contextlib, os
for name in ("plain", "chmod", "fchmod"):
    open(name, "w").close()
os.chmod("plain", 0o755)
for attempt in (
    lambda: os.chmod("chmod", 0o4755),
    lambda: os.fchmod(os.open("fchmod", os.O_RDONLY), 0o2755),
    lambda: os.open("open", os.O_CREAT | os.O_WRONLY, 0o6755),
    lambda: os.mknod("mknod", 0o106755),
):
    with contextlib.suppress(OSError):
        attempt()
"""
    sb.run(code).check()
    assert (tmp_path / "plain").stat().st_mode & 0o7777 == 0o755
    assert [path.name for path in tmp_path.iterdir() if path.stat().st_mode & 0o6000] == []


@pytest.mark.parametrize("mode", ["ro", "copy", "rw"])
@pytest.mark.parametrize("swapped", ["parent", "parent/source"])
def test_a_source_swapped_for_a_link_is_refused(backend, tmp_path, mode, swapped):
    plant(tmp_path, {"parent/source/file": "", "private/source/canary": token()})
    sandbox = Sandbox(backend, mounts=[Mount(tmp_path / "parent/source", "/data", mode)])
    (tmp_path / swapped).rename(tmp_path / "moved")
    (tmp_path / swapped).symlink_to(tmp_path / swapped.replace("parent", "private"))
    with pytest.raises(PolicyError, match="link"), sandbox:
        pass


def test_a_mount_point_swapped_for_a_link_is_refused(backend, make, tmp_path):
    project, private = plant(tmp_path / "project", {"point/x": ""}), plant(tmp_path / "private", {})
    outer = Mount(project, "/project", "rw")
    mounts = [outer, Mount(plant(tmp_path / "inner", {"file": ""}), "/project/point", "copy")]
    planned_before = Sandbox(backend, mounts=mounts)
    make(mounts=[outer]).shell(f"rm -r /project/point; ln -s {private} /project/point").check()
    with pytest.raises(PolicyError, match="link"), planned_before:
        pass
    with pytest.raises(PolicyError, match="link"):
        make(mounts=mounts)
    assert not os.listdir(private)


def test_a_copy_that_does_not_fit_names_the_remedy(make, tmp_path):
    plant(tmp_path, {"large": "x" * 2_000_000})
    with pytest.raises(PolicyError, match=r"No space left.*limits\.disk"):
        make(mounts=[Mount(tmp_path, "/data", "copy")], limits=Limits(disk="1MiB"))


@pytest.mark.unless_different("paths", "holes")
def test_a_project_that_holds_the_callers_environment(backend, tmp_path):
    project = plant(tmp_path / "project", {"main.py": "import installed; print(installed.ANSWER)"})
    python = own_python(project / ".venv")
    (packages,) = project.glob(".venv/lib/*/site-packages")
    plant(packages, {"installed.py": "ANSWER = 42"})
    script = f"""
        from tests.host import succeeding
        for target, mode, exclude in (None, "rw", []), ("/p", "rw", []), (None, "copy", [".venv"]):
            mount = Mount({str(project)!r}, target, mode, exclude)
            with Sandbox(backend, mounts=[mount], workdir=mount.target) as sb:
                assert sb.exec(["python", "main.py"]).check().stdout == "42\\n"
                assert sb.run("import installed; installed.ANSWER").value == 42
                edits = ["touch new", "echo > {packages.relative_to(project)}/installed.py"]
                edits += ["mv .venv old", "rm .venv/lib64"] * (mode == "rw")
                assert succeeding(sb, edits) == ["touch new"], (mount, edits)
    """
    output_of(backend, script, python=python)
    assert (packages / "installed.py").read_text() == "ANSWER = 42"


def test_a_sandbox_edits_tests_and_commits_in_a_repository(make, tmp_path):
    def git(*arguments):
        settings = ["-c", "user.name=Test", "-c", "user.email=test@test.invalid"]
        return subprocess.check_output(["git", "-C", tmp_path, *settings, *arguments], text=True)

    test = "import unittest, calc\nclass T(unittest.TestCase):\n def test(self): assert calc.add(2, 3) == 5"
    plant(tmp_path, {"calc.py": "def add(a, b): return a - b", "test_calc.py": test, "docs/a": ""})
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Start")
    sb = make(
        mounts=[Mount(tmp_path, "/repo", "rw", readonly=[".git/hooks", ".git/config"])], workdir="/repo"
    )
    assert sb.exec(["python", "-m", "unittest"]).exit_code == 1
    sb.shell("sed -i s/-/+/ calc.py && python -m unittest && git mv docs doc && git commit -qam Fix").check()
    assert git("log", "--format=%s").split() == ["Fix", "Start"]
    assert git("show", "HEAD:calc.py") == "def add(a, b): return a + b"
    assert git("status", "--porcelain") == ""


def test_pandas_analyses_a_mounted_csv(make, tmp_path):
    plant(tmp_path, {"sales.csv": "city,amount\nOslo,3\nLima,4\nOslo,5\n"})
    sb = make(mounts=[Mount(tmp_path, "/data")])
    code = "import pandas; pandas.read_csv('/data/sales.csv').groupby('city').amount.sum().to_dict()"
    assert sb.run(code).check().value == {"Lima": 4, "Oslo": 8}
