"""The watchdog's own process, and what is left to the caller's."""

import attrs
import pytest

from isolate import Limits, Sandbox
from isolate.backends import Process
from isolate.backends.base import WATCHDOG
from tests import host
from tests.backends import require
from tests.conformance import targets
from tests.waiting import eventually


@pytest.fixture(scope="module", params=["process", "landlock", "gvisor"])
def name(request):
    with targets.prepare(request.param) as backend:
        return require(backend)


def test_one_serves_all_and_its_death_takes_them_along(name):
    script = """
        from tests import census, host
        from tests.waiting import eventually
        with Sandbox(backend) as first, Sandbox(backend) as second:
            (pid,) = (pid for pid in census.helpers() if "watchdog" in host.read_process(pid, "cmdline"))
            result = first.shell("echo go; sleep 300", on_stdout=lambda text: os.kill(pid, 9))
            print(result.reason, "watchdog" in result.hint, eventually(lambda: not second.alive))
        with Sandbox(backend) as third:
            print(third.run("6 * 7").value)
    """
    assert host.output_of(name, script) == "signal True True\n42\n"


def test_a_sandbox_whose_agent_ignores_the_timeout_is_paused_until_the_caller_is_back():
    """The caller keeps the GIL, in a C function, until the command has been seen to stand still."""
    script = """
        import ctypes
        from tests.support import layers
        with layers.removing() as removed:
            removed.agents_timeout()
            launch = backend.launch
            def impatient(self, plan, cleanup):
                guest = launch(plan, cleanup)
                guest.reply_timeout = 2
                return guest
            removed.patch.setattr(type(backend), "launch", impatient)
            with Sandbox(backend) as sb:
                process = sb.spawn(["sleep", "300"], timeout=1)
                print(*sb.describe().host_pids)
                ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)
                print(process.wait(), sb.run("6 * 7").value)
    """
    with host.caller(require(Process()), script) as caller:
        pids = caller.stdout.readline().split()
        assert eventually(lambda: {host.status(pid)["State"][0] for pid in pids} == {"T"})
        assert caller.communicate("\n")[0] == "137 42\n"


@pytest.mark.filterwarnings("ignore::isolate.WeakerIsolationWarning")
def test_a_third_partys_own_gauge_and_throttle_are_polled():
    class OwnMeans:
        name, used, is_paused = "own", 0, False

        def launch(self, plan, cleanup):
            guest = Process().launch(plan, cleanup)
            mechanisms = {**guest.mechanisms, "memory": WATCHDOG, "cpus": WATCHDOG}
            return attrs.evolve(guest, mechanisms=mechanisms, memory_in_use=self.gauge, throttle=self)

        def gauge(self):
            used, self.used = self.used, 0
            return used

        def cpu_time(self):
            return self.spent

        def pause(self):
            self.is_paused = True

        def resume(self):
            pass

    require("process")
    own = OwnMeans()
    own.spent = 0
    with Sandbox(own, limits=Limits(memory="256MiB", cpus=1)) as sb:
        assert sb.describe().not_covered["absent_caller"].endswith("holds memory, cpus.")
        result = sb.run(
            "import time; print(flush=True); time.sleep(300)",
            on_stdout=lambda _: setattr(own, "used", 257 << 20),
        )
        assert (result.reason, own.is_paused) == ("memory", False)
        own.spent = 5
        assert eventually(lambda: own.is_paused)
