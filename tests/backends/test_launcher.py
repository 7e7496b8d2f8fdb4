"""What the backends that start from the fork server have in common."""

import os
import re

import pytest

from tests import host
from tests.backends import require


@pytest.fixture(scope="module", params=["process", "gvisor"])
def name(request):
    return require(request.param)


def test_a_dead_fork_server_takes_its_sandboxes_along_and_is_replaced(name):
    script = """
        from tests import census, host
        from tests.waiting import eventually
        with Sandbox(backend) as first:
            (server,) = (pid for pid in census.helpers() if "launcher" in host.read_process(pid, "cmdline"))
            processes = {server, *host.descendants(server)}
            os.kill(server, 9)
            assert eventually(lambda: not any(map(host.is_running, processes)) and not first.alive)
            with Sandbox(backend) as second:
                print(second.run("6 * 7").value)
        assert not host.cgroups_named(first.id)
    """
    assert host.output_of(name, script) == "42\n"


@pytest.mark.parametrize("own_interpreter", [False, True])
def test_forbidden_user_namespaces_give_the_cause_and_the_remedy(name, tmp_path, own_interpreter):
    script = """
        import errno, pyseccomp as s
        rules, CLONE_NEWUSER = s.SyscallFilter(s.ALLOW), 0x10000000
        for call in ("clone", "unshare"):
            rules.add_rule(s.ERRNO(errno.EPERM), call, s.Arg(0, s.MASKED_EQ, CLONE_NEWUSER, CLONE_NEWUSER))
        rules.load()
        try:
            Sandbox(backend).run("1")
        except BackendUnavailableError as error:
            print(error)
    """
    options = {"python": host.own_python(tmp_path)} if own_interpreter else {}
    cause, remedy = host.output_of(name, script, **options).split("\nRemedy: ")
    assert "user namespace" in cause
    assert "Operation not permitted" in cause
    assert "Traceback" not in cause
    assert "user.max_user_namespaces" in remedy


def test_a_start_that_runs_out_of_descriptors_at_any_step_leaves_nothing(name):
    script = """
        import resource
        from tests import host
        with Sandbox(backend):
            pass
        count = lambda: len(os.listdir("/proc/self/fd"))
        processes, descriptors = host.descendants(), count()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        for spare in range(200):
            sb = Sandbox(backend)
            resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors - 1 + spare, limits[1]))
            try:
                with sb:
                    break
            except BackendUnavailableError as error:
                assert "Too many open files" in error.cause, error
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            assert count() == descriptors, spare
            assert not host.cgroups_named(sb.id), spare
        assert host.descendants() == processes
        print(spare)
    """
    assert 3 < int(host.output_of(name, script)) < 199


def test_root_without_cap_sys_admin_is_told_so(name):
    if os.geteuid():
        pytest.skip("only root needs it")
    script = """
        from isolate.shared import libc
        libc.prctl(24, 21)  # PR_CAPBSET_DROP, CAP_SYS_ADMIN
        code = "from isolate import Sandbox; Sandbox(%r).run('1')" % backend
        os.dup2(1, 2)
        os.execv(sys.executable, [sys.executable, "-c", code])
    """
    with host.caller(name, script, cwd=host.CHECKOUT) as child:
        assert "This root lacks CAP_SYS_ADMIN" in child.communicate()[0]


def test_nothing_needs_the_calls_that_condas_python_is_built_without():
    pattern = re.compile(r"\b(os|signal)\.(memfd_create|pidfd_open|pidfd_send_signal)\b")
    assert [
        path for path in (host.CHECKOUT / "isolate").rglob("*.py") if pattern.search(path.read_text())
    ] == []


def test_only_the_last_few_idle_fork_servers_stay():
    script = """
        from tests import census, host
        count = lambda: sum("launcher" in host.read_process(pid, "cmdline") for pid in census.helpers())
        with Sandbox(backend, preload=["colorsys"]) as oldest:
            for name in "bisect", "heapq", "keyword", "quopri", "stat", "token":
                with Sandbox(backend, preload=[name]):
                    pass
            print(count(), oldest.run("6 * 7").value)
        print(count())
    """
    assert host.output_of(require("process"), script) == "5 42\n4\n"
