"""What every further interpreter does, whatever its language."""

import asyncio
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from isolate import AsyncSandbox, ExecutionError, PolicyError, SandboxClosedError, UnsupportedError
from tests.waiting import eventually, seconds, time_to_get_going

from .sleepers import Sleeper

# Set x; show it, with the variable v, $A and stdin; start a command that detaches, and spin; die.
CELLS = {
    "python": (
        "x = 6",
        "import os, sys; print(x, v, os.environ.get('A', ''), sys.stdin.read(), sep='|')",
        "import os; os.system('setsid {} &')\nwhile True: pass",
        "import os; os.kill(os.getpid(), 9)",
    ),
    "bash": ("x=6", 'echo "$x|$v|$A|$(cat)"', "(setsid {} &); while :; do :; done", "kill -9 $$"),
    "javascript": (
        "let x = 6",
        "console.log([x, v, process.env.A, require('fs').readFileSync(0)].join('|'))",
        "require('child_process').execSync('setsid {} &', {{stdio: 'ignore'}}); for (;;);",
        "process.kill(process.pid, 9)",
    ),
    "r": (
        "x <- 6",
        "writeLines(paste(x, v, Sys.getenv('A'), toString(readLines('stdin', warn=FALSE)), sep='|'))",
        "system('setsid {} &'); repeat {{}}",
        "tools::pskill(Sys.getpid(), 9)",
    ),
}
PROGRAMS = {"javascript": "node", "r": "Rscript"}
AWKWARD = "'\"`$(exit) \\ é\n😀"


def start(sb, language, **arguments):
    if not shutil.which(PROGRAMS.get(language, "sh")):
        pytest.skip(f"{PROGRAMS[language]} is not installed")
    return sb.interpreter(language, **arguments)


@pytest.mark.parametrize("language", CELLS)
def test_state_lasts_through_a_timeout_and_its_loss_is_told(sb, language):
    assign, show, spin, die = CELLS[language]
    with start(sb, language, env={"A": "first"}) as cells:
        cells.run(assign).check()
        pieces = []
        given = {"variables": {"v": AWKWARD}, "env": {"A": AWKWARD}, "input": "typed"}
        cells.run(show, on_stdout=pieces.append, **given).check()
        assert "".join(pieces) == f"6|{AWKWARD}|{AWKWARD}|typed\n"

        sleeper = Sleeper()
        with ThreadPoolExecutor() as pool:
            spinning = pool.submit(cells.run, spin.format(sleeper), timeout=3 * time_to_get_going(sb))
            assert sleeper.appears(sb)
        result = spinning.result()
        assert (result.reason, result.state_lost, sleeper.count(sb)) == ("timeout", False, 0)
        assert result.usage.cpu_time > 0
        assert cells.run(show).stdout == f"6|{AWKWARD}|first|\n"

        result = cells.run(die)
        assert (result.reason, result.exit_code, result.state_lost) == ("signal", 137, True)
        assert not cells.run(assign).check().state_lost
        assert cells.run(show, variables={"v": "again"}).stdout == "6|again|first|\n"


def test_pythons_have_their_own_state_and_run_side_by_side(sb, here):
    sb.run("mine = 0")
    meet = "import os, time\nopen(mine, 'w').close()\nwhile len(os.listdir()) < 2: time.sleep(0.01)\nmine"
    with sb.interpreter(cwd=here) as one, sb.interpreter(cwd=here) as other, ThreadPoolExecutor() as pool:
        first = pool.submit(one.run, meet, variables={"mine": "one"})
        assert other.run(meet, variables={"mine": "other"}).value == "other"
        assert first.result().value == "one"
        one.reset()
        assert one.run("mine").error.name == "NameError"
        assert one.run("import os; os.getcwd()").value == here
        sb.reset()
        result = other.run("print(1); display(2); mine")
        assert (result.value, [kind for kind, _ in result.events]) == (
            "other",
            ["stdout", "output", "output"],
        )


def test_a_timeout_spares_what_other_interpreters_start_meanwhile(sb):
    with sb.interpreter("bash") as one, sb.interpreter("bash") as other, ThreadPoolExecutor() as pool:
        for stopped, spared, code in (
            (sb.run, one.run, "(setsid {} & echo $!)"),
            (other.run, sb.run, "import os; os.system('{} & echo $!')"),
        ):
            sleeper, begun, ready = Sleeper(), threading.Event(), threading.Event()

            def leave(text, begun=begun, ready=ready):
                begun.set()
                ready.wait(seconds(20))
                raise InterruptedError

            waits = "print(1); import time; time.sleep(600)" if stopped == sb.run else "echo; sleep 600"
            call = pool.submit(stopped, waits, on_stdout=leave)
            assert begun.wait(seconds(20))
            pid = spared(code.format(sleeper)).check().stdout.strip()
            assert sleeper.appears(sb)
            ready.set()
            with pytest.raises(InterruptedError):
                call.result()
            assert sleeper.count(sb) == 1
            sb.shell(f"kill {pid}").check()


def test_threads_take_turns(sb):
    with sb.interpreter("bash") as bash, ThreadPoolExecutor(8) as pool:
        counts = pool.map(lambda _: int(bash.run("echo $((++n))").stdout), range(40))
        assert sorted(counts) == list(range(1, 41))


def test_close_stops_its_cells_and_leaves_no_process(sb):
    sleeper, bash = Sleeper(), sb.interpreter("bash")
    pids = bash.run("echo $$ $PPID").stdout.split()
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(bash.run, str(sleeper), timeout=None) for _ in range(2)]
        assert sleeper.appears(sb)
        bash.close()
    for call in (*(call.result for call in calls), lambda: bash.run(":"), bash.reset):
        with pytest.raises(SandboxClosedError, match="interpreter is closed"):
            call()
    bash.close()
    assert sleeper.count(sb) == 0
    assert eventually(lambda: not any(sb.shell(f"kill -0 {pid}").ok for pid in pids))


def test_a_cancelled_task_stops_its_cell_and_a_closed_sandbox_ends_all(backend):
    async def main():
        async with AsyncSandbox(backend) as sb:
            bash, begun = await sb.interpreter("bash"), asyncio.Event()
            task = asyncio.create_task(bash.run("x=1; echo; sleep 600; x=2", on_stdout=lambda _: begun.set()))
            await begun.wait()
            task.cancel()
            await asyncio.wait([task])
            assert (await bash.run("echo $x")).stdout == "1\n"
        async with bash:
            with pytest.raises(SandboxClosedError):
                await bash.run(":")

    asyncio.run(main())


def test_a_tool_may_use_another_interpreter_but_not_the_one_that_waits(make):
    sb = make(tools={"other": lambda: sb.run("7").value, "same": lambda: python.run("1")})
    with sb.interpreter() as python:
        assert python.run("other()").value == 7
        assert "whose cell is waiting" in python.run("same()").error.message


def test_each_has_its_own_user(make):
    sb = make(allow_root=True)
    for user, uid in ((None, "1000"), ("root", "0")):
        with sb.interpreter("bash", user=user) as bash:
            assert bash.run("id -u >/dev/stdout").stdout.strip() == uid


def test_cpu_time_is_that_of_the_cell(sb):
    with sb.interpreter("bash") as bash:
        result = bash.run("x=1; while :; do :; done", cpu_time=0.2)
        assert (result.reason, result.state_lost) == ("cpu", False)
        assert bash.run("sleep 0.1; echo $x", cpu_time=0.15).stdout == "1\n"


@pytest.mark.parametrize(
    "attack",
    [
        "printf '\\0nonsense\\n' >&241; sleep 600",
        "printf '\\x000 3\\nabc' >&241; sleep 600",
        "printf '\\x000 99999999999\\n' >&241; sleep 600",
        "kill -9 $PPID; sleep 600",
        "trap '' INT; while :; do kill -STOP $PPID; done",
    ],
)
def test_a_driver_that_misbehaves_costs_only_its_own_state(sb, attack):
    with sb.interpreter("bash") as bash:
        pid = bash.run("echo $$").stdout
        result = bash.run(attack, timeout=time_to_get_going(sb))
        assert (result.ok, result.state_lost) == (False, True)
        assert eventually(lambda: not bash.run(f"kill -0 {pid}").ok)
        assert bash.run("echo well").stdout == "well\n"


def test_bad_arguments_are_explained(sb):
    with pytest.raises(PolicyError, match="javascript"):
        sb.interpreter("js")
    with pytest.raises(PolicyError, match="allow_root"):
        sb.interpreter(user="root")
    with pytest.raises(ExecutionError, match=r"cannot start in .*absent"):
        sb.interpreter("bash", cwd="absent")
    for language, package in (("bash", "bash"), ("javascript", "nodejs"), ("r", "r-base-core")):
        with pytest.raises(UnsupportedError, match=f"not found. Install the package {package}"):
            sb.interpreter(language, env={"PATH": "/absent"})
    with sb.interpreter("bash") as bash:
        bash.run("x=1")
        for error, words, arguments in (
            (TypeError, "fresh", {"fresh": True}),
            (TypeError, "'v' holds a dict", {"variables": {"v": {}}}),
            (TypeError, "cannot send 'v'", {"variables": {"v": object()}}),
            (ValueError, "not a name", {"variables": {"a;b": 1}}),
            (ValueError, "not a name", {"env": {"a;b": ""}}),
            (ValueError, "NUL", {"variables": {"v": "\0"}}),
            (ValueError, "NUL", {"code": "\0"}),
            (ValueError, "surrogates", {"code": "\ud800"}),
        ):
            with pytest.raises(error, match=words):
                bash.run(**{"code": "x=2", **arguments})
        assert bash.run("echo $x").stdout == "1\n"


def test_text_replaces_a_list_in_bash_and_stays_text(sb):
    with start(sb, "bash") as bash:
        bash.run("set -eu", variables={"v": ["a", "b"]})
        for text in "($(echo ran))", "plain":
            assert bash.run('echo "${v[@]}"', variables={"v": text}).stdout == f"{text}\n"
