"""The fork server as root installs it, for hosts where AppArmor keeps user namespaces from other programs.

Its caller is any local user, so it never runs the caller's code itself: it imports nothing once it holds the
right to make namespaces, and each child ends in an `exec`, at which AppArmor takes that right away.
"""

from __future__ import annotations

import errno
import os
import sys

from ....guest import label
from ....linux import namespaces
from ....shared import libc
from . import child, records, server

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..messages import ChildOrders


def main() -> None:
    # A child's root is the caller's to fill, /usr/lib included.
    sys.meta_path.clear()
    try:
        libc.write_setting(label.APPARMOR, "changeprofile isolate-launcher-build")
    except OSError as error:
        sys.exit(f"the installed launcher's AppArmor profile is not in force ({error.strerror})")
    # Orders come as plain data: `marshal` is not safe against whoever wrote its input.
    os._exit(server.main(only=lambda setup: child.main(setup, records.receive, _choose_program)))


def _choose_program(orders: ChildOrders) -> Callable[[], int]:
    """Called while paths still are the host's."""
    argv = orders["argv"]
    if not argv:
        return lambda: 0  # only the namespaces were to be tried
    if not orders["is_runsc"]:
        return lambda: _run_program(orders)
    named = os.stat(f"{sys.path[-1]}/../runsc")  # the link beside our own directory
    libc.write_setting("/proc/self/attr/apparmor/exec", "exec isolate-runsc")

    def run_runsc() -> int:
        program = os.open(argv[0], os.O_PATH)
        if not os.path.samestat(os.fstat(program), named):
            raise OSError(errno.EACCES, "the launcher was installed for another runsc")
        os.execve(program, argv, {})

    return run_runsc


def _run_program(orders: ChildOrders) -> int:
    namespaces.bring_up_loopback()
    os.execve(orders["argv"][0], orders["argv"], orders["environment"])
