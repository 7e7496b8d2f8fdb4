import os
import subprocess
from types import SimpleNamespace

import click
import pytest
from click.testing import CliRunner

from isolate import Policy, PolicyError, Sandbox, UnsupportedError
from isolate.backends.container import spec
from isolate.backends.gvisor import nvproxy
from isolate.backends.gvisor.runsc import Runsc, locate
from isolate.plan import Plan
from isolate.plan.gpus import Gpus
from isolate.policy.flags import sandbox_arguments, sandbox_options
from isolate.session.ops import suspend
from tests.support import nvidia


@pytest.fixture
def driver():
    with nvidia.driver("550.90.07") as made_up:
        yield made_up


def nodes(choice):
    return [node.path.removeprefix("/dev/nvidia") for node in Gpus.of(choice).nodes][2:]


@pytest.mark.parametrize(
    "value", [0, 1, True, "0", "0,1", "ALL", [-1], [True], [0.0], ["0"], ["all"], {0: 1}]
)
def test_what_is_neither_all_nor_indices_is_refused(value):
    with pytest.raises(PolicyError, match=r"^gpus: "):
        Policy(gpus=value)


def test_the_file_and_the_flag(tmp_path):
    @click.command()
    @sandbox_options
    def command(**flags):
        return sandbox_arguments(flags)["policy"].gpus

    def chosen(text, *flags):
        (tmp_path / "policy.toml").write_text(f"gpus = {text}\r\n")
        arguments = ["--policy", str(tmp_path / "policy.toml"), *flags]
        return (
            CliRunner().invoke(command, arguments, standalone_mode=False, catch_exceptions=False).return_value
        )

    assert (chosen('"All"'), chosen("[1, 0, 1]"), chosen("[]")) == ("all", (0, 1), ())
    assert [chosen("[1]", "--gpus", word) for word in ("0", "2, 0", "ALL", "none")] == [
        (0,),
        (0, 2),
        "all",
        (),
    ]
    with pytest.raises(PolicyError, match="--gpus: cannot read 'device=0'"):
        chosen("[]", "--gpus", "device=0")


def test_indices_follow_the_bus_and_skip_what_nvidia_smi_would_not_list(driver):
    assert (nodes("all"), nodes((1,))) == (["2", "0", "1"], ["0"])
    (driver.root / "dev/nvidia2").unlink()  # as in a container that was given the other two
    assert nodes("all") == ["0", "1"]
    told = driver.root / f"proc/driver/nvidia/gpus/{nvidia.BUSES[1]}/information"
    told.write_text(told.read_text().replace("No", "Yes"))
    assert nodes("all") == ["1"]


def test_only_the_named_gpus_are_told_of(driver):
    told = [bus for bus in nvidia.BUSES if any(bus in path for path in Gpus.of((1,)).facts)]
    assert told == [nvidia.BUSES[1]]


@pytest.mark.parametrize(
    ("missing", "cause"),
    [
        ("proc/driver/nvidia/version", "no NVIDIA driver is loaded"),
        ("dev/nvidia[0-9]", "no GPU with a node"),
        ("dev/nvidia-uvm", "nvidia-uvm, which is not there. Run `nvidia-modprobe"),
        (f"{nvidia.LIBRARIES}/libcuda.so.550*", "has libcuda.so.550.90.07"),
    ],
)
def test_what_the_host_lacks_is_named(driver, missing, cause):
    for path in list(driver.root.glob(missing)):
        path.unlink()
    with pytest.raises(UnsupportedError, match=f"^gpus: .*{cause}"):
        Gpus.of("all")


def test_libraries_elsewhere_are_found_through_the_loaders_cache(driver):
    for name in "etc", "opt":
        (driver.root / name).mkdir()
    moved = (driver.root / nvidia.LIBRARIES).rename(driver.root / "opt/driver")
    subprocess.run(["/sbin/ldconfig", "-r", driver.root, "/opt/driver"], check=True)
    assert Gpus.of("all").files["lib/libcuda.so.1"] == f"{moved}/libcuda.so.550.90.07"


def test_nothing_is_imported_ahead_for_a_sandbox_with_gpus(driver):
    assert Plan.of("id", Policy(), preload=("json",)).shared_preload
    assert not Plan.of("id", Policy(gpus="all"), preload=("json",)).shared_preload


def test_a_pause_keeps_only_the_files(driver):
    assert not suspend.is_possible(Sandbox("gvisor", gpus="all")._core)


@pytest.mark.parametrize("rootless", [False, True])
def test_a_rootful_engines_device_cgroup_is_opened_for_the_named_alone(driver, rootless):
    plan = Plan.of("id", Policy(gpus=[0]))
    orders = spec.orders(plan, plan.layout, swapped=plan.user)
    contents = spec.Contents(
        plan=plan, image="", python="python3", environment={}, user=(0, 0), orders=orders, setup={}
    )
    engine = SimpleNamespace(rootless=rootless, kind="docker", info={})
    rules = spec.request(engine, contents, plan.policy.limits, "")["HostConfig"].get("DeviceCgroupRules")
    number = (driver.root / "dev/nvidia2").stat().st_rdev
    assert rules == (None if rootless else ["c 1:8 rw"] * 2 + [f"c {os.major(number)}:{os.minor(number)} rw"])


def test_a_backend_that_does_not_say_that_it_can_is_refused():
    class Other:
        name = "other"

        def launch(self, plan, cleanup):
            pytest.fail("It was launched.")

    for backend in Other(), "firecracker":
        with pytest.raises(UnsupportedError, match=r"^gpus: the \w+ backend cannot pass a GPU in"):
            Sandbox(backend, gpus="all")


def test_a_runsc_that_lists_no_driver_is_refused(driver):
    with pytest.raises(UnsupportedError, match="lists no NVIDIA driver"):
        nvproxy.flags(SimpleNamespace(path="runsc", nvidia_drivers=[]), Gpus.of("all"))


def test_a_driver_that_gvisor_does_not_support_is_named():
    if not (supported := locate() and Runsc.find(None).nvidia_drivers):
        pytest.skip("there is no runsc with nvproxy")
    with nvidia.driver("1.2.4"), pytest.raises(UnsupportedError, match=rf"1\.2\.4, only .*{supported[0]}"):
        Sandbox("gvisor", gpus="all").run("1")
