import json
import os
import subprocess

import pytest

from .command import ISOLATE, isolate


def test_code_gets_stdin_and_arguments_and_its_bytes_and_exit_code_come_back():
    code = (
        "import os, sys; os.write(1, b'\\xff' + input().encode()); print(sys.argv, file=sys.stderr); exit(7)"
    )
    done = isolate("run", "-c", code, "a", "--", "--b", input=b"typed\n")
    assert (done.returncode, done.stdout, done.stderr) == (7, b"\xfftyped", b"['-c', 'a', '--b']\n")


def test_code_from_stdin():
    assert isolate("run", input=b"print(6 * 7)").stdout == b"42\n"


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("a.py", "import sys\nprint('é', sys.argv[1])\n"),
        ("a.sh", 'echo é "$1"\n'),
        ("a.js", "console.log('é', process.argv[2])\n"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_runs_in_the_language_of_its_suffix(tmp_path, name, source, encoding):
    (tmp_path / name).write_bytes(source.replace("\n", "\r\n").encode(encoding))
    assert isolate("run", tmp_path / name, "x").stdout.decode() == "é x\n"


def test_json_holds_the_whole_result():
    done = isolate("run", "--json", "-c", "print('hi'); 6 * 7")
    result = json.loads(done.stdout)
    assert (done.returncode, result["stdout"], result["value"], result["ok"]) == (0, "hi\n", 42, True)


def test_a_timeout_exits_with_124_and_says_so():
    done = isolate("run", "--timeout", "0.3", "-c", "while True: pass")
    assert done.returncode == 124
    assert b"Timed out after 0.3 s" in done.stderr


def test_flags_add_to_the_policy_file(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "policy.toml").write_text('[env]\nA = "file"\nB = "file"\n')
    flags = ["--policy", "policy.toml", "-e", "B=flag", "-e", "MINE", "-m", "out:/out:rw", "-w", "/out"]
    environment = {**os.environ, "MINE": "passed", "OTHER": "kept out"}
    script = "echo $A $B $MINE $OTHER > seen"
    assert isolate("exec", *flags, "--", "sh", "-c", script, cwd=tmp_path, env=environment).returncode == 0
    assert (tmp_path / "out/seen").read_text() == "file flag passed\n"


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--backend", "gvsor"], "Did you mean 'gvisor'?"),
        (["--memory", "5 gigs"], "limits.memory"),
        (["--mount", ".:/data:rx"], "mounts.mode"),
        (["--mount", ".:cpy"], "Did you mean 'copy'?"),
        (["--mount", "/no/such/place"], "/no/such/place"),
        (["--policy", "/no/such.toml"], "/no/such.toml"),
    ],
)
def test_a_bad_flag_is_explained_and_nothing_runs(arguments, advice):
    done = isolate("run", *arguments, "-c", "print('ran')")
    assert (done.returncode, done.stdout) == (2, b"")
    assert advice in done.stderr.decode()
    assert b"Traceback" not in done.stderr


def test_a_missing_runtime_exits_with_125_and_the_remedy():
    done = isolate("run", "--backend", "gvisor", "-c", "print('ran')", env={**os.environ, "PATH": "/nowhere"})
    assert (done.returncode, done.stdout) == (125, b"")
    assert b"Remedy: Run `isolate setup gvisor`" in done.stderr


def test_exec_passes_on_the_exit_code_of_a_missing_program():
    assert isolate("exec", "--", "--no-such-program").returncode == 127


def test_it_ends_when_its_reader_does_though_stdin_stays_open():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*ISOLATE, "exec", "yes"], **pipes) as process:
        assert process.stdout.readline() == b"y\n"
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, b"")
