"""`isolate doctor`, `isolate verify --all` and `backend="strongest"`. None may reach the machine's engine."""

import json
import os
import time
import warnings

import pytest
from click.testing import CliRunner

from isolate import BackendUnavailableError, Sandbox, WeakerIsolationWarning, backends
from isolate.backends.selection import starts, strongest
from isolate.backends.selection.starts import Start
from isolate.cli import comparison, main
from isolate.doctor import start_one
from isolate.verify import verify
from tests import host
from tests.backends import require
from tests.cli.command import isolate
from tests.support.engines import hide_the_machines_own
from tests.support.layers import removing
from tests.waiting import eventually, seconds


@pytest.fixture(autouse=True)
def _alone(monkeypatch, tmp_path):
    require("process")
    hide_the_machines_own(monkeypatch, tmp_path)
    monkeypatch.setenv("ISOLATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(strongest, "_known", {})


@pytest.fixture
def _no_programs(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Registers backends of a third party, for the programs that the test starts."""
    files = {
        "odd.py": f"""
import os, time
class Hanging:
    name = "hanging"
    def launch(self, plan, cleanup):
        open({str(tmp_path / "pid")!r}, "w").write(str(os.getpid()))
        time.sleep(600)
class Crashing:
    name = "crashing"
    def launch(self, plan, cleanup):
        raise RuntimeError("out of order")
""",
        "odd-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: odd\nVersion: 1\n",
        "odd-1.dist-info/entry_points.txt": "[isolate.backends]\nhanging=odd:Hanging\ncrashing=odd:Crashing",
    }
    monkeypatch.syspath_prepend(host.plant(tmp_path / "plugin", files))
    return tmp_path / "pid"


@pytest.mark.usefixtures("_no_programs")
def test_the_doctor_says_what_works_and_gives_a_remedy_for_the_rest():
    done = isolate("doctor", "--json", "--deadline", seconds(60))
    report = json.loads(done.stdout)
    process, gvisor = report["backends"]["process"], report["backends"]["gvisor"]
    assert (done.returncode, report["strongest"]) == (0, "process")
    assert (process["works"], process["kernel"], process["mechanisms"]["disk"]) == (True, "shared", "tmpfs")
    assert not gvisor["works"]
    assert "runsc is not on PATH" in gvisor["cause"]
    assert "apt-get install runsc" in gvisor["remedy"]
    assert all(start["works"] or start["remedy"] for start in report["backends"].values())
    assert ["process" in names for names in report["advice"].values()] == [True, True, False, False]
    text = isolate("doctor", "--deadline", seconds(60)).stdout.decode()
    assert all(part in text for part in ("Remedy:", "none here", 'backend="strongest" is process'))


def test_a_backend_that_hangs_is_ended_at_the_deadline(plugin):
    began, deadline = time.monotonic(), seconds(4)
    hanging, crashing = starts.try_starting(["hanging", "crashing"], deadline)
    assert deadline <= time.monotonic() - began < deadline + seconds(3)
    assert (hanging.works, hanging.timed_out) == (False, True)
    assert "--deadline" in hanging.remedy
    assert eventually(lambda: not host.is_running(int(plugin.read_text())))
    assert not crashing.works
    assert "out of order" in crashing.cause
    assert {"hanging", "crashing"} <= set(backends.names()) - set(backends.names_by_depth())


def test_a_backend_that_can_give_up_in_time_says_why(monkeypatch, capsys):
    """This stands in for a KVM that never boots. The real wait is in test_firecracker_failures.py."""

    def launch(self, plan, cleanup):
        raise BackendUnavailableError(f"Silent after {self.boot_timeout} s.", "Use another host.")

    monkeypatch.setattr(backends.Firecracker, "launch", launch)
    start_one.main("firecracker", str(starts.DEADLINE))
    start = Start(**json.loads(capsys.readouterr().out))
    assert (start.works, start.cause, start.remedy) == (False, "Silent after 7.5 s.", "Use another host.")


def test_strongest_is_the_deepest_that_starts(monkeypatch):
    require("gvisor")
    monkeypatch.setattr(starts, "DEADLINE", seconds(60))
    monkeypatch.setattr(backends, "names_by_depth", lambda: ["gvisor", "process"])
    with Sandbox("strongest") as sb:
        assert (sb.backend, sb.run("6 * 7").value) == ("gvisor", 42)
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setenv("ISOLATE_BACKEND", "strongest")
    assert Sandbox().backend == "process"


@pytest.fixture
def trials(monkeypatch):
    """Stands in for hosts that this one is not. It records which backends were tried."""

    class MountsAndLimits(list):
        outcomes = {}  # noqa: RUF012

        def __call__(self, names, deadline):
            self.extend(names)
            return [self.outcomes.get(name) or Start(name, False, 0.1, "absent", "install") for name in names]

    monkeypatch.setattr(starts, "try_starting", tried := MountsAndLimits())
    monkeypatch.setattr(backends, "names_by_depth", lambda: ["firecracker", "gvisor", "process"])
    tried.outcomes.update(process=Start("process", True, 0.1), firecracker=Start("firecracker", False, 12))
    return tried


def as_a_new_process(trials):
    strongest._known.clear()
    trials.clear()
    return Sandbox("strongest").backend, list(trials)


def test_only_what_was_slow_or_worked_is_kept_for_the_next_process(trials, monkeypatch, tmp_path):
    everything = ("process", ["firecracker", "gvisor", "process"])
    assert as_a_new_process(trials) == everything
    assert (Sandbox("strongest").backend, trials) == everything
    assert as_a_new_process(trials) == ("process", ["gvisor"])

    trials.outcomes["gvisor"] = Start("gvisor", True, 1)
    assert as_a_new_process(trials) == ("gvisor", ["gvisor"])
    del trials.outcomes["gvisor"]

    for damage in ("", "[]", '{"version": 1}', "\0"):
        (tmp_path / "cache/starts.json").write_text(damage)
        assert as_a_new_process(trials) == everything
    monkeypatch.setattr(strongest, "_KEPT_SECONDS", 0)
    assert as_a_new_process(trials) == everything


def test_passing_over_a_backend_that_was_merely_late_gives_a_warning(trials):
    trials.outcomes["gvisor"] = Start("gvisor", False, 17, timed_out=True)
    with pytest.warns(WeakerIsolationWarning, match="gvisor did not start in time"):
        assert Sandbox("strongest").backend == "process"


def test_a_busy_moment_is_not_remembered(trials):
    works = trials.outcomes["process"]
    trials.outcomes["process"] = Start("process", False, 15, timed_out=True)
    with pytest.raises(BackendUnavailableError):
        Sandbox("strongest")
    trials.outcomes["process"] = works
    assert Sandbox("strongest").backend == "process"


def test_where_nothing_starts_nothing_runs(trials):
    del trials.outcomes["process"]
    with pytest.raises(BackendUnavailableError, match=r"process: absent\nRemedy: Run `isolate doctor`"):
        Sandbox("strongest")


@pytest.mark.usefixtures("_no_programs")
def test_verify_all_prints_the_backends_side_by_side():
    done = isolate("verify", "--all", env={**os.environ, "COLUMNS": "200"})
    rows = {line.split("  ")[0]: line.split() for line in done.stdout.decode().splitlines()}
    assert done.returncode == 0, done.stdout.decode() + done.stderr.decode()
    assert "process" in rows["check"]
    assert set(rows["limits.memory"][1:]) == {"ok"}
    assert rows["gvisor"][1] == "unavailable:"
    assert isolate("verify", "--all", "--backend", "process").returncode == 2


def test_a_wall_that_fails_its_read_back_is_a_failure_and_not_an_absence(monkeypatch):
    monkeypatch.setattr(backends, "names", lambda: ["process"])
    with removing() as layers:
        layers.storage_size()
        report = comparison.compare()
    assert (report.ok, report.unavailable) == (False, {})
    assert "read-back FAILED" in str(report)
    monkeypatch.setattr(backends, "names", list)
    assert not comparison.compare().ok, "nothing was checked"


def test_verify_exits_with_1_when_a_check_fails(monkeypatch):
    monkeypatch.setattr(verify, "LIMITS", ())
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)  # the command replaces it
    with removing() as layers:
        # A filter that allows everything, which the read-back cannot tell from ours.
        layers.agent(
            "install_filter = lambda _, f=install_filter: f(struct.pack('HBBI', 6, 0, 0, 0x7FFF0000))"
        )
        done = CliRunner().invoke(main, ["verify", "--json"])
    failed = [check["name"] for check in json.loads(done.stdout)["checks"] if not check["passed"]]
    assert (done.exit_code, failed) == (1, ["system calls"])


@pytest.mark.parametrize("reference", ["absent_module:Wall", "json:Absent", "json:JSONDecoder", "os:sep"])
def test_a_registered_backend_that_is_broken_is_named(monkeypatch, tmp_path, reference):
    files = {
        "broken-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: broken\nVersion: 1\n",
        "broken-1.dist-info/entry_points.txt": f"[isolate.backends]\nbroken={reference}",
    }
    monkeypatch.syspath_prepend(host.plant(tmp_path / "plugin", files))
    with pytest.raises(BackendUnavailableError, match=f"Reinstall the package that registers {reference}"):
        Sandbox("broken")
