"""What ordinary programs expect of the system that they run on."""

import errno

import pytest

from isolate import Mount
from tests.waiting import seconds

NAMING_OTHERS = """
import os
open("owned", "w").close()
uid, gid, fd = os.getuid(), os.getgid(), os.open("owned", os.O_RDONLY)
os.chown("owned", uid, gid), os.fchown(fd, -1, gid), os.lchown("owned", uid, -1), os.setresuid(uid, -1, uid)
errors = set()
for call, *arguments in [
    (os.chown, "owned", 0, 0), (os.lchown, "owned", 197609, -1), (os.fchown, fd, uid, 5),
    (lambda: os.chown("owned", -1, 5, dir_fd=os.open(".", os.O_RDONLY)),),
    (os.setuid, 0), (os.setgid, 0), (os.seteuid, 5), (os.setregid, -1, 5), (os.setresgid, gid, gid, 5),
]:
    try:
        errors.add(call(*arguments))
    except OSError as error:
        errors.add(error.errno)
list(errors)
"""


def test_naming_another_user_or_group_is_not_permitted(make):
    assert make().run(NAMING_OTHERS).check().value == [errno.EPERM]


def test_a_copy_that_would_keep_its_owner_goes_on_without(sb, here):
    sb.shell("cp -p /usr/bin/env . && ./env true", cwd=here).check()


INSTALL = "mkdir -p ~/{0} && printf '#!/bin/sh\\necho {1}' > ~/{0}/{2} && chmod +x ~/{0}/{2}"


def test_programs_installed_at_home_are_on_the_path(make):
    sb = make()
    sb.shell(
        f"{INSTALL.format('.local/bin', 'newer', 'tac')}; {INSTALL.format('go/bin', 'own', 'own')}"
    ).check()
    assert sb.shell("tac; own").stdout == "newer\nown\n"


def test_root_never_runs_what_the_default_user_has_installed(make):
    sb = make(allow_root=True)
    sb.shell(INSTALL.format(".local/bin", "planted", "whoami")).check()
    sb.shell(INSTALL.format(".local/bin", "own", "own"), user="root").check()
    assert sb.exec(["whoami"]).stdout == "planted\n"
    assert sb.shell("whoami; own; echo $GEM_HOME", user="root").stdout == "root\nown\n/root/.gem\n"


def test_a_terminal_can_be_opened_by_its_common_name(sb):
    with sb.spawn(["bash", "-i"], pty=True) as process:
        process.stdin.write(b"sh -c 'echo $((6 * 7))! > /dev/tty' > /dev/null 2>&1 < /dev/null; exit\n")
        assert process.wait(seconds(30)) == 0
        assert b"42!" in process.stdout.read(timeout=seconds(30))
    assert not sb.shell("echo x > /dev/tty").ok


WATCH = """
import ctypes, os, select
libc = ctypes.CDLL(None)
events = libc.inotify_init()
assert libc.inotify_add_watch(events, b"/data", 0x100) >= 0
"""


@pytest.mark.unless_different("ipc")
def test_a_watcher_hears_the_host_or_the_description_says_that_it_does_not(make, tmp_path):
    sb = make(mounts=[Mount(tmp_path, "/data")])
    sb.run(WATCH).check()
    (tmp_path / "new").touch()
    heard = sb.run("os.listdir('/data'), bool(select.select([events], [], [], 0)[0])").check().value
    assert heard == (["new"], "file_watchers" not in sb.describe().not_covered)
