"""The instructions that turn EINVAL for another id into EPERM, on both architectures."""

import errno
import struct

import pytest

from isolate.guest.other_ids import refusals
from tests.unit.test_seccomp import name_of, trace

OWN, UNCHANGED = 1000, 0xFFFFFFFF
REFUSED, PASSED_ON = 0x50000 | errno.EPERM, 12345
NEXT_FILTER = struct.pack("HBBI", 0x06, 0, 0, PASSED_ON)
IDS = {
    **dict.fromkeys(("chown", "fchown", "lchown"), (1, 2)),
    **dict.fromkeys(("setuid", "setgid"), (0,)),
    **dict.fromkeys(("setreuid", "setregid"), (0, 1)),
    **dict.fromkeys(("setresuid", "setresgid"), (0, 1, 2)),
    "fchownat": (2, 3),
}


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_only_another_id_is_refused_and_all_else_goes_on_to_the_filter(arch):
    program = refusals(arch, OWN) + NEXT_FILTER
    for number in range(512):
        for rest in OWN, UNCHANGED:
            for index in range(6):
                args = [0 if at == index else rest for at in range(6)]
                is_id = index in IDS.get(name_of(arch, number), ())
                assert trace(program, arch, number, args)[0] == (REFUSED if is_id else PASSED_ON), number


def test_another_architectures_calls_are_left_to_the_filter():
    assert trace(refusals("x86_64", OWN) + NEXT_FILTER, "aarch64", 105)[0] == PASSED_ON
