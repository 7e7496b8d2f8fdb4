"""A real VMM that does not come up, or whose owner goes."""

import os
import signal
import struct

import attrs
import pytest

from isolate import BackendUnavailableError, Limits, Sandbox
from isolate.backends.firecracker import kernel
from tests import host
from tests.backends import test_firecracker
from tests.conformance import targets
from tests.waiting import eventually, seconds

pytestmark = test_firecracker.pytestmark


@pytest.fixture(scope="module")
def backend():
    with targets.prepare("firecracker") as chosen:
        yield chosen


def fails_to_start(backend, words):
    sandbox = Sandbox(backend, limits=Limits(memory="32MiB"))
    with pytest.raises(BackendUnavailableError, match=f"(?s){words}") as caught, sandbox:
        pass
    assert not [pid for pid in host.descendants() if sandbox.id in host.read_process(pid, "cmdline")]
    assert not host.cgroups_named(sandbox.id)
    return str(caught.value)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the stand-in kernel is x86 code")
def test_a_guest_that_never_boots(backend, tmp_path):
    # It writes an escape character and a letter to the serial port, and then spins.
    code, address = bytes.fromhex("66baf803 b01bee b041ee ebfe"), 0x1000000
    header = struct.pack(
        "<4s4B8xHHIQQQI6H", b"\x7fELF", 2, 1, 1, 0, 2, 62, 1, address, 64, 0, 0, 64, 56, 1, 0, 0, 0
    )
    segment = struct.pack("<II6Q", 1, 5, 120, address, address, len(code), len(code), 0)
    (tmp_path / "vmlinux").write_bytes(header + segment + code)
    stuck = attrs.evolve(backend, kernel=tmp_path / "vmlinux", boot_timeout=seconds(0.5))
    assert "\x1b" not in fails_to_start(stuck, r"KVM never booted.*still silent.*\\x1bA.*Remedy.*gvisor")


def test_a_kernel_without_its_drivers(backend, tmp_path):
    prepared = kernel.find(None, None)
    if b".ko" not in prepared.path("modules").read_bytes():
        pytest.skip("this kernel has its drivers built in")
    bare = attrs.evolve(backend, kernel=prepared.path("image"), modules=tmp_path)
    fails_to_start(bare, "lacks virtio_mmio or virtio_blk.*console.*isolate setup firecracker")


def test_the_vmm_dies_even_if_the_fork_server_is_killed(backend):
    script = "sb = Sandbox(backend); print(sb.describe().runtime['pid']); input(); sb.close()"
    with host.caller(backend, script) as owner:
        vmm = int(owner.stdout.readline())
        processes = host.descendants(owner.pid)
        (server,) = (pid for pid in processes if host.status(pid)["PPid"] == [str(owner.pid)])
        id = host.read_process(vmm, "cmdline").split("\0")[2]
        os.kill(vmm, signal.SIGSTOP)  # so that it is not the guest that ends it
        os.kill(server, signal.SIGKILL)
        assert eventually(lambda: not any(map(host.is_running, processes)))
        owner.communicate("\n", timeout=seconds(20))
    assert owner.returncode == 0
    assert not host.cgroups_named(id)
