"""One subreaper starts command after command. No call may feel an earlier one through it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from isolate import Sandbox
from tests.conformance.sleepers import Sleeper
from tests.conformance.test_exec import FIND_SUBREAPER_AND_AGENT
from tests.waiting import TOO_LARGE_TO_REUSE, time_to_get_going

INHERITED = """
umask; ulimit -a; nice; nproc; id; pwd; trap -p; cat /proc/self/oom_score_adj
grep -E '^(Sig(Blk|Ign)|Cap|NoNewPrivs|Seccomp:)' /proc/self/status
read pid _ _ _ group session _ < /proc/$$/stat; [ $pid = $group -a $pid = $session ] && echo leads
"""


@pytest.fixture(scope="module")
def sb(backend):
    """Not the shared one, whose agent may have grown too large for its subreapers to be kept."""
    with Sandbox(backend) as sandbox:
        yield sandbox


def subreaper_of(sandbox, **options):
    return int(sandbox.shell(f"{FIND_SUBREAPER_AND_AGENT} echo $subreaper", **options).check().stdout)


def test_a_subreaper_is_used_again_only_while_it_has_no_descendant(sb):
    first = subreaper_of(sb)
    assert sb.exec(["no-such-program"]).exit_code == 127
    assert subreaper_of(sb) == first
    sleeper = Sleeper()
    pid = sb.shell(f"setsid {sleeper} & echo $!").stdout
    assert subreaper_of(sb) != first
    assert sleeper.appears(sb)
    later = Sleeper()
    assert sb.shell(f"setsid {later} & {later}", timeout=time_to_get_going(sb)).reason == "timeout"
    assert (sleeper.count(sb), later.count(sb)) == (1, 0)
    sb.shell(f"kill {pid}").check()


def test_a_command_inherits_the_same_as_from_a_fork(sb):
    assert subreaper_of(sb, env=TOO_LARGE_TO_REUSE) != subreaper_of(sb)
    expected = sb.shell(INHERITED, env=TOO_LARGE_TO_REUSE).stdout
    assert "\n1000\n" in expected
    assert expected.endswith("leads\n")
    assert sb.shell(INHERITED).stdout == expected


def test_the_agent_keeps_its_place_when_memory_runs_out(sb):
    assert int(sb.shell(f"{FIND_SUBREAPER_AND_AGENT} cat /proc/$agent/oom_score_adj").check().stdout) < 1000


def test_a_subreaper_is_closed_to_its_commands(sb):
    result = sb.shell(f"{FIND_SUBREAPER_AND_AGENT} : < /proc/$$/mem; echo own; : < /proc/$subreaper/mem")
    assert (result.stdout, result.ok) == ("own\n", False)


@pytest.mark.parametrize(
    "change",
    [
        "os.kill(pid, signal.SIGKILL)",
        "os.kill(pid, signal.SIGSTOP)",
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "resource.prlimit(pid, resource.RLIMIT_NOFILE, (1, 1))",
        "resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, 0))",
    ],
)
def test_what_is_done_to_a_waiting_subreaper_does_not_reach_the_next_command(sb, change):
    script = "ulimit -a; nice; echo once >> ~/runs; cat ~/runs; rm ~/runs"
    expected = sb.shell(script).check().stdout
    sb.run(f"import os, resource, signal; pid = {subreaper_of(sb)}; {change}").check()
    assert sb.shell(script).check().stdout == expected


def test_stopping_a_handle_late_spares_the_next_command(sb):
    with sb.spawn(["true"]) as earlier:
        earlier.wait()
        later = sb.spawn(["cat"])
    with later:
        later.stdin.write(b"alive")
        later.stdin.close()
        assert later.wait() == 0


def test_cpu_time_is_each_commands_own(sb):
    assert sb.shell("while :; do :; done", cpu_time=0.3).reason == "cpu"
    result = sb.exec(["sleep", "0.1"], cpu_time=0.25)
    assert result.ok


def test_a_subreaper_keeps_no_copy_of_another_calls_large_request(make):
    sandbox, size = make(), 48 << 20
    sandbox.run("pass")
    sandbox.run("#" * size).check()
    sandbox.exec(["true"])
    sandbox.run("pass")
    assert sandbox.exec(["true"]).usage.peak_memory < size
    assert subreaper_of(sandbox) == subreaper_of(sandbox)


def test_commands_at_once_get_their_own_streams(sb):
    def echo(number):
        return sb.shell(f"cat; exit {number}", input=str(number))

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(echo, range(12)))
    assert [(result.stdout, result.exit_code) for result in results] == [(str(n), n) for n in range(12)]


def test_each_command_has_its_users_present_rights(make):
    sandbox = make(allow_root=True)
    script = "id -u; id -G; grep CapPrm /proc/self/status; echo reopened > /dev/stdout"
    expected = sandbox.shell(script, env=TOO_LARGE_TO_REUSE).check().stdout
    assert [sandbox.shell(script).stdout for _ in range(2)] == [expected] * 2
    assert sandbox.exec(["id", "-u"], user="root").stdout == "0\n"
    assert sandbox.shell(script).stdout == expected
    sandbox.files.write_text("/etc/group", "extra:x:77:sandbox\n", user="root")
    assert "77" in sandbox.exec(["id", "-G"]).stdout.split()
