"""`syscalls="debug"` on hosts unlike this one, which are stood in for by altering the guest agent."""

import pytest

from isolate import Sandbox, UnsupportedError
from isolate.describe import debugging
from isolate.guest.debugging import keeping_core_limit
from isolate.session import start_request
from isolate.verify.prober import probe
from tests.backends import require
from tests.support import layers as support
from tests.unit.test_seccomp import ALLOW, EPERM, ERRNO, trace

OPEN_THE_AGENT = "apply = lambda setup, apply=apply: (apply(setup), libc.prctl(libc.PR_SET_DUMPABLE, 1))"
CHANGE_LIMIT = """
import resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_NOFILE, (500, 500))
[*resource.getrlimit(resource.RLIMIT_CORE), *resource.getrlimit(resource.RLIMIT_NOFILE)]
"""


@pytest.fixture
def layers():
    require("process")
    with support.removing() as layers:
        yield layers


def with_pattern(layers, pattern):
    layers.guest_code("guest.debugging", f"_core_pattern = lambda: {pattern!r}")
    layers.patch.setattr(debugging, "core_pattern", lambda: pattern)


def test_no_code_runs_if_a_tracer_reaches_the_agent(layers):
    layers.agent("libc.prctl = lambda *words, call=libc.prctl: words == (4, 0) or call(*words)")
    with (
        pytest.raises(UnsupportedError, match="read the guest agent's memory"),
        Sandbox("process", syscalls="debug"),
    ):
        pass


def test_nor_if_the_host_forbids_tracing(layers):
    layers.patch.setattr(start_request, "agents_level", lambda level: "default")
    with (
        pytest.raises(UnsupportedError, match=r"needs ptrace.*ptrace_scope"),
        Sandbox("process", syscalls="debug"),
    ):
        pass


def test_verify_notices_a_traceable_agent(layers):
    layers.agent(OPEN_THE_AGENT)
    with Sandbox("process", syscalls="debug") as sb:
        assert probe(sb._core, None, "_trace", 1).told["agent"] == ["read", "traced"]


@pytest.mark.parametrize(
    ("pattern", "gaps"),
    [
        (b"|/usr/lib/handler %p", {"core_files"}),
        (b"/var/crash/core", {"core_files"}),
        (b"@/run/handler", {"core_files", "core_handler"}),
    ],
)
def test_the_core_limit_is_held_where_a_dump_would_leave(layers, pattern, gaps):
    with_pattern(layers, pattern)
    with Sandbox("process", syscalls="debug") as sb:
        assert sb.run(CHANGE_LIMIT).value == [1, 1, 500, 500]
        assert {name for name in sb.describe().not_covered if name.startswith("core")} == gaps


def test_it_can_be_lowered_where_dumps_stay_inside(layers):
    with_pattern(layers, b"core.%p")
    with Sandbox("process", syscalls="debug") as sb:
        assert sb.run(CHANGE_LIMIT).value == [0, 0, 500, 500]


@pytest.mark.parametrize("syscalls", ["default", "strict"])
@pytest.mark.parametrize(
    ("pattern", "limit", "gaps"),
    [(b"|/usr/lib/handler %p", 1, set()), (b"@/run/handler", 0, {"core_handler"}), (b"core", 0, set())],
)
def test_other_levels_hold_it_too_if_the_host_has_a_pipe(layers, syscalls, pattern, limit, gaps):
    """Only the host is shown the pattern, as where the guest cannot read it."""
    layers.patch.setattr(debugging, "core_pattern", lambda: pattern)
    with Sandbox("process", syscalls=syscalls) as sb:
        assert sb.run(CHANGE_LIMIT).value == [limit, limit, 500, 500]
        assert {name for name in sb.describe().not_covered if name.startswith("core")} == gaps


def test_the_handler_is_listed_if_a_hard_limit_of_zero_is_inherited(layers):
    with_pattern(layers, b"|/usr/lib/handler %p")
    layers.agent("apply = lambda setup, apply=apply: (resource.setrlimit(4, (0, 0)), apply(setup))")
    with Sandbox("process") as sb:
        assert "core_handler" in sb.describe().not_covered


@pytest.mark.parametrize(("arch", "setrlimit", "prlimit"), [("x86_64", 160, 302), ("aarch64", 164, 261)])
def test_no_spelling_of_the_call_changes_the_limit(arch, setrlimit, prlimit):
    program = keeping_core_limit(arch) + b"\x06\0\0\0" + ALLOW.to_bytes(4, "little")

    def verdict(number, *args):
        return trace(program, arch, number, [*args, *[0] * (6 - len(args))])[0]

    for core in 4, 1 << 32 | 4:
        for pointer in 8, 1 << 32:
            assert verdict(setrlimit, core, pointer) == verdict(prlimit, 0, core, pointer) == ERRNO
            assert verdict(prlimit, 0, core, pointer, pointer) == EPERM
            assert verdict(prlimit, 0, core, 0, pointer) == ALLOW
    assert verdict(setrlimit, 7, 4) == verdict(prlimit, 4, 7, 8) == verdict(0, 4, 4, 4) == ALLOW
