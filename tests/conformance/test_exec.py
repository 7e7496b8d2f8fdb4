"""`exec` and `shell`, and what a command can do to the processes above it."""

import hashlib
import io
import os
import pathlib
import pickle
import subprocess
import sys

import pytest

from isolate import PolicyError, SandboxClosedError
from tests.conformance.sleepers import Sleeper
from tests.waiting import eventually, time_to_get_going

# It names the two only after checking them, so that no other process can get a signal.
FIND_SUBREAPER_AND_AGENT = """
set -e
subreaper=$PPID
read _ _ _ agent _ < /proc/$subreaper/stat
[ "$(cat /proc/$subreaper/comm /proc/$agent/comm | xargs)" = "isolate-subreap isolate-agent" ]
"""


@pytest.mark.parametrize(
    ("argv", "exit_code", "reason", "stderr"),
    [
        (["true"], 0, "exit", ""),
        (["sh", "-c", "echo why >&2; exit 255"], 255, "exit", "why"),
        (["sh", "-c", "kill -TERM $$"], 143, "signal", ""),
        (["no-such-program"], 127, "exit", "no-such-program: command not found"),
        ([""], 127, "exit", "command not found"),
        (["/etc/passwd"], 126, "exit", "Permission denied"),
    ],
)
def test_exit_codes(sb, argv, exit_code, reason, stderr):
    result = sb.exec(argv)
    assert (result.exit_code, result.reason, result.ok) == (exit_code, reason, exit_code == 0)
    assert stderr in result.stderr
    assert not result.state_lost


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"argv": "ls -l"}, TypeError, r"use shell\(\)"),
        ({"argv": []}, ValueError, "name a program"),
        ({"argv": ["a\0b"]}, ValueError, "NUL"),
        ({"env": {"A": 1}}, PolicyError, "env.A"),
        ({"cwd": ""}, PolicyError, "cwd"),
        ({"user": "root"}, PolicyError, "allow_root"),
    ],
)
def test_bad_arguments_are_refused(sb, arguments, kind, words):
    with pytest.raises(kind, match=words):
        sb.exec(**{"argv": ["true"], **arguments})


def test_a_list_for_the_shell_gets_exec_as_the_remedy(sb):
    with pytest.raises(TypeError, match=r"use exec\(\)"):
        sb.shell(["ls", "-l"])


def test_arguments_arrive_as_they_are(sb):
    result = sb.exec(["printf", "%s|", "a b", "$HOME", "", "é", b"\xff", pathlib.PurePosixPath("/p")])
    assert result.stdout_bytes == "a b|$HOME||é|".encode() + b"\xff|/p|"
    assert sb.shell("printf abc").stdout == "abc"


def test_a_mebibyte_of_arguments(sb):
    words = [letter * 2**16 for letter in "abcdefghijklmnop"]
    assert sb.exec(["printf", "%s", *words]).stdout == "".join(words)
    too_long = sb.exec(["true", "x" * (8 << 20)])
    assert too_long.exit_code == 126
    assert "too long" in too_long.stderr


def test_stdin(sb):
    data = os.urandom(5 << 20)
    assert hashlib.sha256(sb.exec(["cat"], input=data).stdout_bytes).digest() == hashlib.sha256(data).digest()
    assert sb.exec(["wc", "-c"], input=io.BytesIO(data)).stdout.strip() == str(len(data))
    assert sb.exec(["head", "-c", "3"], input=data).stdout_bytes == data[:3]
    assert sb.exec(["cat"], input=io.StringIO("é")).stdout == "é"
    assert sb.exec(["cat"], input="").ok
    assert sb.shell("read x").exit_code == 1


def test_a_failure_to_read_the_input_is_raised(sb):
    class Broken:
        def read(self, size):
            raise OSError("bad disk")

    with pytest.raises(OSError, match="bad disk"):
        sb.exec(["cat"], input=Broken())
    assert sb.exec(["true"]).ok


def test_cwd_and_env_belong_to_one_call(sb):
    sb.files.mkdir("exec-here")
    script = 'echo "$(pwd) ${ADDED-unset} ${HOME:+home}"'
    inside = sb.shell(script, cwd="exec-here", env={"ADDED": "a=b"})
    assert inside.stdout == f"{sb.workdir}/exec-here a=b home\n"
    assert sb.shell(script).stdout == f"{sb.workdir} unset home\n"
    missing = sb.exec(["true"], cwd="absent")
    assert missing.exit_code == 126
    assert f"cannot start in {sb.workdir}/absent" in missing.stderr


def test_a_command_finds_an_ordinary_world(sb, tmp):
    sb.files.write_text(f"{tmp}/x", "text")
    script = """
set -e
cat ${TMPDIR-/tmp}/x > /dev/stdout
mkdir -p ~/.cache/tool && touch ~/.cache/tool/entry
python -c '' && python3 -c ''
yes | head -n 0; echo " ${PIPESTATUS[0]}"
"""
    result = sb.shell(script)
    assert (result.stdout, result.stderr) == ("text 141\n", "")


def test_a_hint_is_the_last_line(sb):
    assert "can write in" in str(sb.exec(["touch", "/usr/absent"])).splitlines()[-1]


def test_signals_that_the_caller_ignores_are_not_ignored_inside(backend):
    caller = """
import pickle, signal, sys
from isolate import Sandbox
for number in (signal.SIGHUP, signal.SIGINT):
    signal.signal(number, signal.SIG_IGN)
with Sandbox(pickle.load(sys.stdin.buffer)) as sb:
    print([sb.shell(f"kill -{name} $$").exit_code for name in ("HUP", "INT")])
"""
    done = subprocess.run([sys.executable, "-c", caller], input=pickle.dumps(backend), capture_output=True)
    assert done.stdout == b"[129, 130]\n", done.stderr


def test_background_children_live_on_and_may_go_on_writing(sb):
    sleeper = Sleeper()
    script = f"(until [ -e ~/go-on ]; do sleep 0.05; done; head -c 2M /dev/zero && exec {sleeper}) & echo $!"
    pid = int(sb.shell(script).check().stdout)
    assert sb.shell("touch ~/go-on").stdout == ""
    assert sleeper.appears(sb)
    sb.shell(f"kill {pid}").check()


def test_calls_leave_no_process_behind(sb):
    def subreapers():
        return sb.shell("cat /proc/[0-9]*/comm").stdout.count("isolate-subreap")

    before = subreapers()
    for _ in range(3):
        sb.shell("sleep 0.05 &")
    assert eventually(lambda: subreapers() <= before)


def test_a_command_that_kills_its_subreaper_is_ended(sb):
    sleeper = Sleeper()
    result = sb.shell(f"{FIND_SUBREAPER_AND_AGENT} setsid {sleeper} & kill -KILL $subreaper; exec {sleeper}")
    assert (result.reason, result.exit_code) == ("signal", 137)
    assert sleeper.count(sb) == 0


def test_a_command_that_stops_its_subreaper_still_times_out(sb):
    sleeper = Sleeper()
    result = sb.shell(
        f"{FIND_SUBREAPER_AND_AGENT} kill -STOP $subreaper; {sleeper}", timeout=time_to_get_going(sb)
    )
    assert result.reason == "timeout"
    assert sleeper.count(sb) == 0


def test_ordinary_signals_pass_the_agent_and_the_subreaper_by(sb):
    sb.run("kept = 1")
    script = "for name in HUP INT QUIT TERM USR1 SEGV TSTP CHLD; do kill -$name $agent $subreaper; done"
    assert sb.shell(FIND_SUBREAPER_AND_AGENT + script).ok
    assert sb.run("kept").value == 1


def test_killing_the_agent_harms_at_most_the_sandbox(make):
    """Linux shields PID 1 from its own namespace. Not every kernel does."""
    sandbox = make()
    result = sandbox.shell(f"{FIND_SUBREAPER_AND_AGENT} kill -KILL $agent || true; sleep 0.2")
    if result.ok:
        assert sandbox.run("1 + 1").value == 2
    else:
        assert (result.reason, result.state_lost, sandbox.alive) == ("signal", True, False)
        with pytest.raises(SandboxClosedError, match="died"):
            sandbox.run("1")
