"""`isolate setup` against a release server of the test's own. Its programs are stand-in scripts.

The server's paths follow the makers' install instructions. No test here meets the makers' own servers.
"""

import errno
import hashlib
import http.server
import io
import os
import shutil
import subprocess
import tarfile
import threading
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from isolate import BackendUnavailableError, PolicyError, Sandbox
from isolate.backends import Firecracker
from isolate.backends.firecracker import cache as firecracker_cache
from isolate.backends.firecracker import control, disks, initramfs, kernel, programs
from isolate.backends.firecracker import setup as firecracker_setup
from isolate.backends.gvisor import runsc
from isolate.backends.gvisor import setup as gvisor_setup
from isolate.cli.setup import setup
from isolate.host.paths import cache_location
from isolate.shared import libc
from tests.backends import require, test_firecracker
from tests.cli.command import isolate

USUAL_CACHE = cache_location()
ARCH = os.uname().machine
RELEASE = "1.15.1"  # not the pinned one
BUILD = f"v{RELEASE}-{ARCH}"
FIRECRACKER = f"/v{RELEASE}/firecracker-{BUILD}.tgz"
GVISOR = f"/{gvisor_setup.VERSION}/{ARCH}/gvisor.tar.bz2"
VMM = b"#!/bin/sh\necho Firecracker v1.15.1\n"
RUNSC = b"#!/bin/sh\nprintf '  -%s\\n' network ignore-cgroups host-uds\n"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOLATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "cache"


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.asked.append(self.path)
            body = served.files.get(self.path)
            self.send_response(404 if body is None else 302 if isinstance(body, str) else 200)
            if isinstance(body, str):
                self.send_header("Location", body)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else b"")

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files, served.asked, served.url = {}, [], f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=[0.01]).start()
        yield served
        served.shutdown()


def publish(server, path, members):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o4777
            archive.addfile(member, io.BytesIO(content))
    suffix, algorithm = (".sha512", "sha512") if path.endswith(".bz2") else (".sha256.txt", "sha256")
    server.files[path] = packed.getvalue()
    server.files[path + suffix] = f"{hashlib.new(algorithm, packed.getvalue()).hexdigest()}  name\n".encode()


def publish_firecracker(server, text=VMM):
    members = {f"release-{BUILD}/{name}-{BUILD}": text for name in ("firecracker", "jailer", "other")}
    publish(server, FIRECRACKER, {**members, "../outside": b""})


def installed(cache):
    files = (p for p in cache.rglob("*") if p.is_file() and not p.is_relative_to(cache / "etc"))
    return {str(p.relative_to(cache / "programs")): p.stat().st_mode for p in files}


def test_firecracker_and_its_jailer_are_taken_from_the_release(server, cache):
    publish_firecracker(server)
    server.files["/moved"], server.files[FIRECRACKER] = server.files[FIRECRACKER], f"{server.url}/moved"
    firecracker_setup.install(server.url, RELEASE)
    assert installed(cache) == {"firecracker/firecracker": 0o100755, "firecracker/jailer": 0o100755}
    found = programs.locate("firecracker")
    assert programs.find_jailer(None, found) == f"{cache}/programs/firecracker/jailer"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda files: files.update({FIRECRACKER: files[FIRECRACKER] + b"x"}), "checksum"),
        (lambda files: files.update({f"{FIRECRACKER}.sha256.txt": b""}), "checksum"),
        (lambda files: files.pop(f"{FIRECRACKER}.sha256.txt"), "404"),
    ],
)
def test_a_bad_download_leaves_the_earlier_release(server, cache, spoil, words):
    publish_firecracker(server, VMM + b"#earlier")
    firecracker_setup.install(server.url, RELEASE)
    publish_firecracker(server, VMM + b"#later")
    spoil(server.files)
    done = isolate("setup", "firecracker", "--release", RELEASE, "--url", server.url)
    assert (done.returncode, words in done.stderr.decode()) == (125, True), done.stderr
    assert [(cache / "programs" / name).read_bytes() for name in installed(cache)] == [VMM + b"#earlier"] * 2


def test_a_release_comes_only_over_tls_or_from_the_loopback(server, tmp_path):
    with pytest.raises(PolicyError, match="https"):
        firecracker_setup.install(tmp_path.as_uri(), "1.0.0")
    server.files[f"{FIRECRACKER}.sha256.txt"] = f"http://localhost:{server.server_port}/plain"
    with pytest.raises(PolicyError, match="https"):
        firecracker_setup.install(server.url, RELEASE)
    assert "/plain" not in server.asked


def test_a_missing_runsc_is_downloaded_once_and_works(server, cache, tmp_path, monkeypatch):
    require("gvisor")
    with open(runsc.locate(), "rb") as real:
        publish(server, GVISOR, {"./runsc": real.read(), "gvisor-bin/helper": b"", "gvisor-bin/../x": b""})
    for name in filter(None, map(shutil.which, ("newuidmap", "newgidmap"))):
        (tmp_path / os.path.basename(name)).symlink_to(name)
    monkeypatch.setitem(gvisor_setup.DIGESTS, ARCH, hashlib.sha512(server.files[GVISOR]).hexdigest())
    for _ in range(2):
        done = CliRunner().invoke(setup, ["gvisor", "--url", server.url], env={"PATH": str(tmp_path)})
        assert done.output.endswith("works.\n"), done.exception
    assert installed(cache).keys() == {"runsc/runsc", "runsc/gvisor-bin/helper"}
    assert server.asked == [GVISOR]


def test_the_pinned_release_must_match_our_checksum_whatever_the_server_says(server, cache):
    build = f"v{firecracker_setup.VERSION}-{ARCH}"
    publish(server, GVISOR, {"runsc": RUNSC})
    path = f"/v{firecracker_setup.VERSION}/firecracker-{build}.tgz"
    publish(server, path, {f"release-{build}/firecracker-{build}": VMM})
    for program in "gvisor", "firecracker":
        done = isolate("setup", program, "--download", "--url", server.url)
        assert (done.returncode, b"but isolate's source gives" in done.stderr) == (125, True), done.stderr
    assert not installed(cache)


def test_a_machine_without_a_pinned_checksum_is_refused(server, monkeypatch):
    monkeypatch.delitem(gvisor_setup.DIGESTS, ARCH)
    with pytest.raises(BackendUnavailableError, match=f"(?s)no checksum.*{ARCH}.*--release"):
        gvisor_setup.install(server.url, gvisor_setup.VERSION)
    assert not server.asked


def install_loose_runsc(server, content, release="20250106.0"):
    path = f"/20250106.0/{ARCH}/runsc"
    server.files[path] = content
    server.files[f"{path}.sha512"] = f"{hashlib.sha512(content).hexdigest()}  runsc\n".encode()
    gvisor_setup.install(server.url, release)


@pytest.mark.parametrize("release", ["20250106.0", "release-20250106.0"])
def test_an_older_gvisor_is_a_loose_program(server, cache, release):
    install_loose_runsc(server, RUNSC, release)
    assert installed(cache) == {"runsc/runsc": 0o100755}
    assert Path(runsc.locate()).read_bytes() == RUNSC


def test_a_release_that_does_not_exist_is_not_blamed_on_the_network(server):
    for program in gvisor_setup, firecracker_setup:
        with pytest.raises(BackendUnavailableError, match=r"404.*\nRemedy: Check --release"):
            program.install(server.url, "9.9.9")


def test_a_release_that_is_too_old_leaves_the_earlier_one(server):
    install_loose_runsc(server, RUNSC)
    with pytest.raises(BackendUnavailableError, match="December 2022 or later"):
        install_loose_runsc(server, b"#!/bin/sh\n")
    assert Path(runsc.locate()).read_bytes() == RUNSC


def failing(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_full_disk_leaves_the_earlier_release(server, cache, monkeypatch):
    install_loose_runsc(server, RUNSC)
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(BackendUnavailableError, match=r"(?s)No space left.*free some space"):
        install_loose_runsc(server, RUNSC + b"#later")
    assert [(cache / "programs" / name).read_bytes() for name in installed(cache)] == [RUNSC]


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_release_replaces_the_whole_of_the_earlier_one(server, cache, monkeypatch, can_exchange):
    publish(server, f"/latest/{ARCH}/gvisor.tar.bz2", {"runsc": RUNSC, "gvisor-bin/helper": b""})
    gvisor_setup.install(server.url, "latest")
    if not can_exchange:
        monkeypatch.setattr(libc, "call", failing(errno.EINVAL))
    install_loose_runsc(server, RUNSC + b"#later")
    assert [(cache / "programs" / name).read_bytes() for name in installed(cache)] == [RUNSC + b"#later"]


ELF, DRIVER = b"\x7fELF kernel", b"the block driver"
MODULES = {"usr/lib/modules/7.2.1-x/kernel/virtio_blk.ko": DRIVER}
# Each distribution's packages for one kernel. The first depends on the others.
KERNEL_PACKAGES = {
    "debian-12": {"linux-image": {"boot/vmlinuz-7.2.1-x": ELF, **MODULES}},
    "ubuntu": {"linux-image": {"boot/vmlinuz-7.2.1-x": ELF}, "linux-modules": MODULES},
    "debian-14": {
        "linux-image": {},
        "linux-binary": {"usr/lib/modules/7.2.1-x/vmlinuz": ELF},
        "linux-modules": MODULES,
    },
}


def offer_with_apt(tmp_path, monkeypatch, packages):
    """The real apt gets a repository of these packages, and no other."""
    if not shutil.which("apt-get"):
        pytest.skip("this host has no apt")
    image, *parts = versioned = [f"{name}-7.2.1-x" for name in packages]
    depends, index = {"linux-image-virtual": [image], image: parts}, []
    for name, files in zip(["linux-image-virtual", *versioned], [{}, *packages.values()], strict=True):
        control = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: tests\nDescription: tests\n"
        control += f"Depends: {', '.join(depends[name])}\n" if depends.get(name) else ""
        for path, content in {**files, "DEBIAN/control": control.encode()}.items():
            (tmp_path / name / path).parent.mkdir(0o755, parents=True, exist_ok=True)
            (tmp_path / name / path).write_bytes(content)
        subprocess.run(["dpkg-deb", "-Znone", "--build", tmp_path / name], check=True, capture_output=True)
        deb = (tmp_path / f"{name}.deb").read_bytes()
        digest = hashlib.sha256(deb).hexdigest()
        index.append(f"{control}Filename: {name}.deb\nSize: {len(deb)}\nSHA256: {digest}\n")
    (tmp_path / "Packages").write_text("\n".join(index))
    (tmp_path / "sources.list").write_text(f"deb [trusted=yes] copy:{tmp_path} ./")
    settings = [f'Dir::{part} "{tmp_path}";' for part in ("Etc", "State", "Cache")]
    settings += 'Dir::State::status "/dev/null";', 'APT::Sandbox::User "root";'
    (tmp_path / "settings").write_text("\n".join(settings))
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "settings"))
    subprocess.run(["apt-get", "update"], check=True, capture_output=True)


@pytest.mark.parametrize("distribution", KERNEL_PACKAGES)
def test_the_kernel_is_found_however_it_is_packaged(tmp_path, monkeypatch, distribution):
    offer_with_apt(tmp_path, monkeypatch, KERNEL_PACKAGES[distribution])
    firecracker_setup.prepare_kernel(None, None, print)
    record = kernel.find(None, None)
    assert (record.path("image").read_bytes(), record.facts["state"]) == (ELF, ["vmlinuz-7.2.1-x"])
    assert DRIVER in record.path("modules").read_bytes()


def test_packages_without_a_kernel(tmp_path, monkeypatch):
    offer_with_apt(tmp_path, monkeypatch, {"linux-image": MODULES})
    with pytest.raises(BackendUnavailableError, match=r"(?s)hold no kernel.*--kernel"):
        firecracker_setup.prepare_kernel(None, None, print)


@pytest.mark.filterwarnings("ignore:.*security advisory")
@pytest.mark.parametrize(
    ("release", "linux", "is_refused"),
    [
        ("1.13.2", "6.17.0", True),
        ("1.8.0", "7.2.13+deb14", True),
        ("1.13.2", "6.16.12", False),
        ("1.12.1", "6.2.0", False),
        ("1.14.0", "6.17.0", False),
    ],
)
def test_a_pair_that_corrupts_vsock_data_is_refused(tmp_path, monkeypatch, release, linux, is_refused):
    """The pair is the one in Firecracker's changelog for 1.14.0. Both are stand-ins here."""
    (vmm := tmp_path / "firecracker").write_text(f"#!/bin/sh\necho Firecracker v{release}")
    vmm.chmod(0o755)
    (tmp_path / "vmlinux").write_bytes(ELF + f"\0Linux version {linux} (gcc)\0".encode())
    monkeypatch.setattr(programs, "check_kvm", lambda: None)
    monkeypatch.setattr(control, "client_module", lambda: None)
    monkeypatch.setattr(disks, "root_disks", mock.Mock(side_effect=BackendUnavailableError("Accepted", "")))
    words = r"(?s)can corrupt.*setup firecracker --download" if is_refused else "Accepted"
    backend = Firecracker(firecracker=str(vmm), kernel=str(tmp_path / "vmlinux"))
    with pytest.raises(BackendUnavailableError, match=words), Sandbox(backend):
        pass


@test_firecracker.pytestmark
def test_the_real_firecracker_is_downloaded_and_boots(server, cache, monkeypatch):
    with monkeypatch.context() as usual:
        usual.setenv("ISOLATE_CACHE", USUAL_CACHE)
        real, built = programs.locate("firecracker"), firecracker_cache.directory()
        files = {"firecracker": real, "jailer": programs.find_jailer(None, real)}
        cache.mkdir(0o700)
        (cache / built.name).symlink_to(built)  # the kernel and the disks, which take long to make
        shutil.copy(initramfs.find_busybox(), cache.parent)
    members = {f"release-{BUILD}/{name}-{BUILD}": Path(path).read_bytes() for name, path in files.items()}
    publish(server, FIRECRACKER, members)
    env = {**os.environ, "PATH": f"{cache.parent}:{os.environ['PATH']}"}
    done = isolate("setup", "firecracker", "--release", RELEASE, "--url", server.url, env=env)
    assert f"Firecracker is {cache}/programs/".encode() in done.stderr
    assert done.stderr.endswith(b"backend='firecracker' works.\n"), done.stderr


def test_a_sandbox_names_the_command_instead_of_downloading(cache, monkeypatch):
    monkeypatch.setenv("PATH", str(cache))
    for backend in ("gvisor", "firecracker"):
        with pytest.raises(BackendUnavailableError, match=f"isolate setup {backend}"), Sandbox(backend):
            pass
    assert not installed(cache)
