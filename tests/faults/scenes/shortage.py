"""A full disk, and no descriptors left."""

import contextlib
import errno
import os
import resource
import socket
import tempfile
from pathlib import Path
from unittest import mock

from isolate import ExecutionError, Limits, Mount, Sandbox, SandboxError
from isolate.backends import Container
from isolate.backends.support import bundle
from isolate.errors import explaining_shortage
from isolate.guest import confine
from isolate.linux import namespaces
from isolate.plan import etc
from isolate.shared import landlock, libc
from tests import census
from tests.faults.points import Point, naming, spread
from tests.support import archives

from . import life

_PAGE = 4096


@contextlib.contextmanager
def _descriptors_limited():
    """Gives a function that leaves room for that many more."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)

    def leave(spare):
        probes = [os.dup(0) for _ in range(spare + 1)]
        for fd in probes:
            os.close(fd)
        resource.setrlimit(resource.RLIMIT_NOFILE, (probes[-1], limits[1]))

    try:
        yield leave
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def first_start_without_descriptors(backend, step):
    """The helpers and the background thread start now too."""
    sb = Sandbox(backend)
    for spare in range(0, 400, step):
        with naming(spare), _descriptors_limited() as leave:
            leave(spare)
            try:
                sb.run("1").check()
                break
            except SandboxError as error:
                assert "Too many open files" in str(error), error  # noqa: PT017
        sb.close()
        census.assert_nothing_remains(backend, sb.id)
        sb = Sandbox(backend)
    assert 3 < spare < 400 - step
    sb.close()
    census.assert_nothing_remains(backend, sb.id)


def planning_without_descriptors(backend):
    """A search that cannot be made must not pass for one that found nothing to hide."""
    os.makedirs("source/inner")
    with socket.socket(socket.AF_UNIX) as canary, mock.patch.object(landlock, "abi", return_value=6):
        canary.bind("source/inner/socket")
        mounts, plans = [Mount("source")], []

        def searched():
            """The plan as a start completes it."""
            with explaining_shortage():
                session = Sandbox(backend, mounts=mounts)._core
                session._search_mounts()
            return session.plan

        for warm in False, True:
            with _descriptors_limited() as leave, contextlib.suppress(SandboxError):
                leave(0)
                plans.append(searched())
            assert not plans, warm
            assert searched().grants[0].hidden == ("inner/socket",)


def listing_without_descriptors(backend):
    """A listing that is cached must not pass for an empty one, which would spoil every later start."""
    for listing, *arguments in (bundle._members, "shared"), (etc.without_copy,):
        expected = listing(*arguments)
        listing.cache_clear()
        with _descriptors_limited() as leave, contextlib.suppress(OSError):
            leave(0)
            listing(*arguments)
        assert listing(*arguments) == expected


def _each_step(sb):
    """`life.call`, without opening a file itself."""
    assert sb.run("len(big)", variables={"big": life.NEW}).check().value == len(life.NEW)
    result = sb.shell("tee file; exit 3", input=life.NEW)
    assert (result.reason, result.exit_code, result.stdout_bytes) == ("exit", 3, life.NEW), result
    try:
        sb.files.download("file", life.TARGET)
    except OSError as error:
        assert error.errno == errno.EMFILE, error  # noqa: PT017


def descriptors_run_out(backend, moment, rounds):
    """From some point on, a descriptor can be opened only in the place of one that is closed."""
    steps = {"start": life.start, "call": _each_step, "close": life.close}

    def live(sb, point):
        for name, step in steps.items():
            with point if name == moment else contextlib.nullcontext():
                step(sb)

    life.assert_another_works(backend)
    live(Sandbox(backend), point := Point())
    descriptors = census.descriptors()
    for number in [1, *spread(point.passed, rounds)]:
        with naming(number):
            sb = Sandbox(backend)
            with _descriptors_limited() as leave, contextlib.suppress(SandboxError):
                try:
                    live(sb, Point(number, lambda: leave(0)))
                except ExecutionError as error:
                    assert "Too many open files" in str(error), error  # noqa: PT017
                finally:
                    sb.close()
            life.assert_no_file_is_half_written()
            census.assert_nothing_remains(backend, sb.id, descriptors)
    life.assert_another_works(backend)


def _mount_small_disks(*paths):
    """In a mount namespace of this program's own. It must have no thread yet."""
    uid, gid = os.geteuid(), os.getegid()
    libc.call("unshare", namespaces.CLONE_NEWNS | (namespaces.CLONE_NEWUSER if uid else 0))
    if uid:
        for name, text in ("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1"):
            Path("/proc/self", name).write_text(text)
    libc.mount("", "/", flags=0x44000)  # MS_REC | MS_PRIVATE
    for path, mode in paths:
        os.makedirs(path, exist_ok=True)
        libc.mount("tmpfs", str(path), "tmpfs", 0, f"size=2m,nr_inodes=200,mode={mode}")
    if uid:
        confine.keep_only_capabilities(0)


@contextlib.contextmanager
def _filled(disk, *, pages=None, inodes=None):
    """Leave that much free."""
    folder = Path(tempfile.mkdtemp(dir=disk))
    if pages is not None:
        (folder / "ballast").write_bytes(bytes((os.statvfs(disk).f_bavail - pages) * _PAGE))
    for number in range(0 if inodes is None else os.statvfs(disk).f_favail - inodes):
        (folder / str(number)).touch()
    try:
        yield
    finally:
        for path in folder.iterdir():
            path.unlink()
        folder.rmdir()


def _assert_is_full(error):
    assert "No space left on device" in str(error), error


def full_disk(backend, can_mount, can_take_image):
    disk, cache, tmp = Path("disk").absolute(), Path("cache").absolute(), tempfile.gettempdir()
    _mount_small_disks((disk, 755), (cache, 700), (tmp, 1777))
    os.environ["ISOLATE_CACHE"] = str(cache)
    # From the scene's user namespace, an engine's container cannot be watched.
    limits = Limits(memory=None) if isinstance(backend, Container) else Limits()
    _download_to(backend, disk, limits)
    if can_mount:
        _write_to_mount(backend, disk)
    _start_with_full(backend, tmp, limits)
    if can_take_image:
        _unpack_to(backend, cache)


def _download_to(backend, disk, limits):
    (disk / "file").write_bytes(life.OLD)
    with Sandbox(backend, limits=limits) as sb:
        sb.files.write_bytes("file", life.NEW)
        for room in {"pages": 0}, {"pages": 100}, {"inodes": 0}:
            with _filled(disk, **room):
                try:
                    sb.files.download("file", disk / "file")
                except OSError as error:
                    _assert_is_full(error)
            assert (os.listdir(disk), (disk / "file").read_bytes()) == (["file"], life.OLD)
        sb.files.download("file", disk / "file")
    assert (disk / "file").read_bytes() == life.NEW
    (disk / "file").unlink()


def _write_to_mount(backend, disk):
    with Sandbox(backend, mounts=[Mount(disk, mode="rw")]) as sb:
        _assert_is_full(sb.shell(f"head -c 4M /dev/zero > {disk}/file").stderr)
        sb.shell(f"rm {disk}/file && echo again > {disk}/file").check()
    assert (disk / "file").read_text() == "again\n"


def _start_with_full(backend, tmp, limits):
    for room in [{"pages": 0}, *({"inodes": count} for count in (0, 1, 2, 5))]:
        sb = Sandbox(backend, limits=limits)
        with _filled(tmp, **room):
            try:
                with sb:
                    sb.files.write_text("file", "text")
                    assert sb.run("open('file').read()").value == "text"
            except (SandboxError, OSError) as error:
                _assert_is_full(error)
                assert isinstance(error, SandboxError) or error.filename.startswith(sb.workdir)  # noqa: PT017
        census.assert_nothing_remains(backend, sb.id)


def _unpack_to(backend, cache):
    archive = Path("image.tar").absolute()
    archives.write(archive, archives.oci_files([archives.tar(archives.file("data", life.NEW))]))
    for room in [*({"pages": n} for n in (0, 100, 256, 257)), *({"inodes": n} for n in range(0, 30))]:
        with _filled(cache, **room):
            try:
                with Sandbox(backend, image=archive) as sb:
                    assert sb.files.read_bytes("/data") == life.NEW
                return
            except SandboxError as error:
                _assert_is_full(error)
        assert not list(cache.glob("images/*/work/*"))
    raise AssertionError("it never had room enough")
