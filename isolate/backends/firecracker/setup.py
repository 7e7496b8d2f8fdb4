"""`isolate setup firecracker`: everything that a start needs, fetched or built beforehand."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ...errors import BackendUnavailableError, printable
from ...host import leftovers
from ..support import download
from . import cache, disks, initramfs, kernel, programs

RELEASES = "https://github.com/firecracker-microvm/firecracker/releases/download"
# Its makers patch the last two minor releases. 1.16.0 and 1.16.1 can stall a vsock after a pause.
VERSION = "1.18.0"
# The SHA-256 of that release's archive. Change the three together.
DIGESTS = {
    "x86_64": "1ac8eec866dd5eea14efecf6323e22b23eea24054545338a5b34bc5bca6623cd",
    "aarch64": "2a6130ff0338901ff9d7fbd73ce046c6b1c6123889dc84a34d678aa53bd0c0c2",
}

# Debian's, then Ubuntu's. Each depends on the current image.
_KERNEL_PACKAGES = ("linux-image-cloud-amd64", "linux-image-cloud-arm64", "linux-image-virtual")
_SECONDS_FOR_APT = 1200
_BY_HAND = "Without apt, install busybox yourself, and name a kernel with --kernel."


def install(url: str, version: str) -> download.Checksum:
    """Returns what the download was checked against."""
    tag = f"v{version.removeprefix('v')}"
    build = f"{tag}-{os.uname().machine}"
    names = {f"release-{build}/{name}-{build}": name for name in ("firecracker", "jailer")}
    archive = f"{url.rstrip('/')}/{tag}/firecracker-{build}.tgz"
    if tag == f"v{VERSION}":
        checksum = download.pinned("sha256", DIGESTS)
    else:
        checksum = download.published("sha256", f"{archive}.sha256.txt")
    with download.installing("firecracker") as target:
        download.unpack_release(archive, checksum, target, names.get)
        programs.find(str(target / "firecracker"))  # one that is too old must not replace one that works
    return checksum


def prepare_guest(
    image: Path | None, modules: Path | None, include: Sequence[str], say: Callable[[str], object]
) -> None:
    """The kernel, BusyBox and the root disk. A damaged one is built again."""
    for path in cache.directory().glob("*.json"):
        try:
            if record := cache.load(path.stem):
                record.check(thoroughly=True)
        except BackendUnavailableError as error:
            say(error.cause)
    prepare_kernel(image, modules, say)
    if not initramfs.find_busybox():
        with (
            _unpacked(["busybox-static"], say) as tree,
            download.installing("busybox") as target,
            open(_file_in(tree, "busybox", "**/bin/busybox"), "rb") as busybox,
        ):
            download.write_program(busybox, target / "busybox")
    initramfs.shell()
    size = sum(record.path("disk").stat().st_size for record in disks.root_disks(tuple(include)))
    say(f"The root disk takes {size >> 20} MiB in {cache.directory()}.")


def prepare_kernel(image: Path | None, modules: Path | None, say: Callable[[str], object]) -> None:
    if image:
        kernel.prepare(kernel.PREPARED, image, modules or kernel.modules_of(image), [], [str(image)])
    elif not (prepared := cache.load(kernel.PREPARED)) or _is_outdated(prepared):
        with _stock_kernel(say) as stock:
            modules = kernel.modules_of(stock)
            name = f"vmlinuz-{modules.name}" if modules else stock.name
            kernel.prepare(kernel.PREPARED, stock, modules, [], [name])
    say(f"The guest's kernel is {kernel.find(None, None).facts['state'][0]}.")


def _is_outdated(prepared: cache.Record) -> bool:
    """One that the caller named, by its path, is never replaced by the distribution's."""
    return (
        not kernel.is_complete(prepared)
        and re.fullmatch(r"vmlinuz-[^/]+", prepared.facts["state"][0]) is not None
    )


@contextlib.contextmanager
def _stock_kernel(say: Callable[[str], object]) -> Iterator[Path]:
    """The distribution's kernel for VMs, which boots sooner than the host's own; or else that one."""
    packages = _kernel_packages() if shutil.which("apt-get") else []
    if packages:
        with _unpacked(packages, say) as tree:
            yield _file_in(tree, "kernel", *(place.format("*") for place in kernel.PLACES))
    elif os.access(own := kernel.of_host(), os.R_OK):
        yield own
    else:
        raise BackendUnavailableError(
            f"There is no guest kernel: {own} cannot be read, and apt offers none.",
            "Run `apt-get update` first, or name one with --kernel.",
        )


def _kernel_packages() -> list[str]:
    def depended_on(package: str, prefix: str) -> list[str]:
        listing = _run(["apt-cache", "depends", package], check=False)
        return re.findall(rf"Depends: ({prefix}-\d\S+)", listing)[:1]

    images = [image for package in _KERNEL_PACKAGES for image in depended_on(package, "linux-image")][:1]
    # Ubuntu keeps the modules in a package of their own. Debian 14 does so with the kernel too.
    parts = ("linux-binary", "linux-modules")
    return images + [package for image in images for part in parts for package in depended_on(image, part)]


def _file_in(tree: Path, what: str, *patterns: str) -> Path:
    for path in (path for pattern in patterns for path in tree.glob(pattern)):
        if path.is_file() and not path.is_symlink():  # an absolute link would lead to the host's own
            return path
    raise BackendUnavailableError(f"The packages that apt offers hold no {what}.", _BY_HAND)


@contextlib.contextmanager
def _unpacked(packages: Sequence[str], say: Callable[[str], object]) -> Iterator[Path]:
    """apt checks them against the distribution's signatures. Nothing is installed, so it takes no root."""
    say(f"Downloading {' and '.join(packages)} with apt-get.")
    with leftovers.temporary_directory(cache.directory()) as work:
        _run(["apt-get", "download", *packages], cwd=work)
        for package in Path(work).glob("*.deb"):
            _run(["dpkg-deb", "--extract", str(package), f"{work}/tree"])
        yield Path(work, "tree")


def _run(argv: list[str], *, cwd: str | None = None, check: bool = True) -> str:
    environment = {**os.environ, "LC_ALL": "C"}
    try:
        return subprocess.run(
            argv,
            cwd=cwd,
            env=environment,
            capture_output=True,
            text=True,
            timeout=_SECONDS_FOR_APT,
            check=check,
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        words = printable(str(getattr(error, "stderr", None) or error).strip()[-500:])
        raise BackendUnavailableError(
            f"`{' '.join(argv)}` failed: {words}",
            f"Run `apt-get update` first. {_BY_HAND}",
        ) from None
