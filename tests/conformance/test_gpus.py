"""`gpus`, on a made-up driver. No test here has a real GPU."""

import errno

import attrs
import pytest

from isolate import PolicyError, Sandbox, UnsupportedError
from isolate.plan.gpus import Gpus
from tests.host import succeeding, token
from tests.support import images, nvidia

CUDA = "import ctypes; print(bool(ctypes.CDLL('libcuda.so.1').seccomp_arch_native()))"
OPENS = """
import os
def opens(path):
    try:
        os.close(os.open(path, os.O_RDWR | os.O_NOCTTY))
    except OSError:
        return False
    return True
[name for name in names if opens(f"{dev}/nvidia{name}")]
"""
NAMES = ["ctl", "-uvm", "0", "1", "2"]


@pytest.fixture(scope="module")
def driver():
    with nvidia.driver() as made_up:
        yield made_up


@pytest.fixture(scope="module")
def first(backend, driver):
    """A sandbox with GPU 0, whose node is nvidia2."""
    try:
        sandbox = Sandbox(backend, gpus=[0], env={"LD_LIBRARY_PATH": "/own"})
        sandbox.run("")
    except UnsupportedError as error:
        pytest.skip(str(error).partition(". ")[0])
    with sandbox:
        yield sandbox


@pytest.fixture
def dev(driver, differences):
    """Where the nodes are. A backend without a root of its own leaves them at the host's paths."""
    return f"{driver.root}/dev" if "paths" in differences else "/dev"


def opened(sb, dev):
    return sb.run(OPENS, variables={"names": NAMES, "dev": dev}).value


def test_only_the_named_gpus_can_be_opened(first, make, sb, dev):
    assert opened(first, dev) == ["ctl", "-uvm", "2"]
    assert opened(make(gpus="all"), dev) == NAMES
    # At the host's paths, the two that stand in for the control nodes are /dev/random, which is open anyway.
    assert opened(sb, dev) == ([] if dev == "/dev" else NAMES[:2])
    assert "gpus" not in sb.describe().not_covered


def test_the_node_is_that_gpus_and_the_drivers_calls_get_through(first, driver, dev):
    if first.describe().kernel != "shared":
        pytest.skip("nvproxy passes on only what a real driver answers")
    canary = token()
    assert succeeding(first, [f"printf {canary} > {dev}/nvidia2"])
    assert driver.heard(0) == canary
    code = """
import fcntl, socket
def answer(request):
    with open(dev + "/nvidiactl", "rb+", buffering=0) as file:
        try:
            fcntl.ioctl(file, request, bytes(72))
        except OSError as error:
            return error.errno
socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET).close()
[answer(request) for request in (0xC04846D2, 0x30000001, 37)], open("/sys/module/nvidia/initstate").read()
"""
    assert first.run(code, variables={"dev": dev}).value == ([errno.EINVAL] * 3, "live\n")


def test_the_loader_finds_the_loaded_drivers_libraries(first, driver):
    assert first.run(CUDA).stdout == first.exec(["python3", "-c", CUDA]).stdout == "True\n"
    own, ours = first.shell("printf %s $LD_LIBRARY_PATH").stdout.split(":")
    assert own == "/own"
    names = ["libcuda.so", "libnvidia-ml.so.1", f"libnvidia-ml.so.{driver.version}", "libcuda.so.1.2.3"]
    reads = [f"cat {ours}/{name} > /dev/null" for name in names]
    writes = [f"echo >> {ours}/libcuda.so.1", f"touch {ours}/libc.so.6"]
    assert succeeding(first, reads + writes) == reads[:3]


@pytest.mark.parametrize("allow_root", [False, True])
def test_an_image_gets_the_driver_too(first, make, allow_root):
    sb = make(image=str(images.archive("python")), gpus=[1], allow_root=allow_root)
    assert (sb.run(CUDA).stdout, sb.exec(["nvidia-smi"]).stdout) == ("True\n", "made-up smi\n")
    assert opened(sb, "/dev") == ["ctl", "-uvm", "0"]


def test_what_proc_tells_of_the_other_gpus_is_hidden(first, make, monkeypatch, differences):
    """Only a real driver has directories there, so one that every kernel has stands in."""
    if first.describe().kernel != "shared" or "paths" in differences:
        pytest.skip("it does not have the host's /proc")
    found = attrs.evolve(Gpus.of((0,)), others=("/proc/tty",))
    monkeypatch.setattr(Gpus, "of", lambda choice: found)
    assert first.shell("ls /proc/tty").stdout
    assert make(gpus=[0]).shell("ls /proc/tty && echo empty").stdout == "empty\n"


def test_describe_says_what_it_opens(first, driver):
    gaps = first.describe().not_covered
    assert f"NVIDIA driver {driver.version}, for GPU 0." in gaps["gpus"]
    assert "not limited" in gaps["gpu_memory"]


def test_a_fork_has_the_files_and_the_gpus_but_not_the_memory(first, dev):
    with pytest.raises(UnsupportedError, match="what a GPU holds"):
        first.fork(memory=True)
    first.files.write_text("file", "text")
    with first.fork(memory=False) as twin:
        assert (twin.files.read_text("file"), opened(twin, dev)) == ("text", ["ctl", "-uvm", "2"])


def test_an_index_that_does_not_exist_is_named(first, backend):
    with pytest.raises(PolicyError, match=r"gpus: this host has no GPU 3, 7\. Choose from 0, 1, 2,"):
        Sandbox(backend, gpus=[0, 7, 3])
