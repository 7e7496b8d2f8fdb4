"""The kernel, the disks and their cache, which take no VM to check."""

import gzip
import lzma
import os
import stat
import subprocess
import warnings

import pytest

from isolate import BackendUnavailableError, Limits, PolicyError
from isolate.backends import Firecracker
from isolate.backends.firecracker import cache, contents, disks, kernel, programs
from isolate.backends.firecracker.contents import Selection
from isolate.backends.firecracker.spec import Size
from tests import host
from tests.host import plant

ELF = b"\x7fELF" + bytes(range(256)) * 40


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOLATE_CACHE", str(tmp_path / "cache"))


def listing(record):
    """Each path on a disk, with its mode and owner."""
    argv = [contents.tool("unsquashfs", "squashfs-tools"), "-lln", "-d", "", record.path("disk")]
    rows = (line.split(None, 5) for line in subprocess.check_output(argv, text=True).splitlines())
    return {row[5].partition(" -> ")[0]: (row[0], row[1]) for row in rows if len(row) == 6}


def compressed(kind, data):
    if kind == "lz4":
        block = pytest.importorskip("lz4.block").compress(data, store_size=False)
        return b"\x02\x21\x4c\x18" + len(block).to_bytes(4, "little") + block
    if kind == "zstd":
        return subprocess.check_output(["zstd"], input=data)
    return {"xz": lzma.compress, "gzip": gzip.compress}[kind](data)


@pytest.mark.parametrize("kind", ["xz", "gzip", "lz4", "zstd"])
def test_a_stock_kernel_is_unpacked_with_its_modules_in_order(tmp_path, kind):
    payload = compressed(kind, ELF) + len(ELF).to_bytes(4, "little")
    header = bytearray(1024 + 16)
    header[0x1F1], header[0x202:0x206], header[0x248] = 1, b"HdrS", 16
    header[0x24C:0x250] = len(payload).to_bytes(4, "little")
    image = plant(tmp_path / "boot", {}) / "vmlinuz-6.1.0-x"
    image.write_bytes(header + payload + b"the rest of the boot code")
    modules = plant(
        tmp_path / "lib/modules/6.1.0-x/kernel", {"virtio-ring.ko": "ring", "unused.ko": "unused"}
    )
    (modules / "virtio_blk.ko.x").write_bytes(compressed(kind, b"block\0depends=virtio-ring\0"))
    record = kernel.find(str(image), None)
    assert record.path("image").read_bytes() == ELF
    drivers = record.path("modules").read_bytes()
    assert (
        drivers.index(b"00-virtio_ring.ko") < drivers.index(b"01-virtio_blk.ko") < drivers.index(b"block\0")
    )
    assert b"unused" not in drivers


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "cannot read"), (b"text", "not a Linux kernel"), (b"\x1f\x8bxxxx", "damaged")],
)
def test_a_bad_kernel_is_named(tmp_path, content, words):
    if content:
        (tmp_path / "kernel").write_bytes(content)
    with pytest.raises(BackendUnavailableError, match=f"(?s){words}.*isolate setup firecracker"):
        kernel.find(str(tmp_path / "kernel"), None)


def test_the_environments_disk_follows_the_environment(tmp_path):
    """A new process each time, since each looks at every file once."""
    python = host.own_python(tmp_path / "venv")
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    script = """
        from isolate.backends.firecracker import contents, disks
        print(disks._up_to_date(contents.selections(())[-1]).name)
    """

    def built():
        with open(tmp_path / "stderr", "w+") as stderr:
            record = cache.load(host.output_of(None, script, python=python, stderr=stderr).strip())
        return record, "building the environment disk" in (tmp_path / "stderr").read_text()

    plant(tmp_path / "venv", {"pip.conf": "a password"})
    plant(packages, {"module.py": "one"})
    (packages / "module.py").chmod(0o4755)
    first, was_shown = built()
    files = listing(first)
    assert (files[f"{packages}/module.py"], was_shown) == (("-rwxr-xr-x", "0/0"), True)
    assert any("/libc.so" in path for path in files)
    assert not any("pip.conf" in path for path in files)

    plant(packages, {"__pycache__/module.pyc": ""})
    assert built() == (first, False)
    plant(packages, {"module.py": "two"})
    assert built()[0].digests != first.digests
    assert not first.path("disk").exists()


def test_a_running_process_notices_a_new_package(tmp_path, monkeypatch):
    packages = plant(tmp_path / "packages", {"old.py": ""})
    monkeypatch.setattr("site.getsitepackages", lambda: [str(packages)])
    monkeypatch.setattr(contents, "selections", lambda extra: [Selection("environment", (str(packages),))])
    os.utime(packages, (0, 0))
    assert f"{packages}/new.py" not in listing(*disks.root_disks(()))
    plant(packages, {"new.py": ""})
    assert f"{packages}/new.py" in listing(*disks.root_disks(()))


def test_the_system_has_the_tools_and_what_was_included():
    def tops(*extra):
        return contents.selections(extra)[0].tops

    assert {os.path.realpath(path) for path in ("/bin/bash", "/usr/bin/git")} <= set(tops())
    assert set(tops("/usr/share/doc")) - set(tops()) == {"/usr/share/doc"}
    for name in ("no-such-program", "/etc/passwd"):
        with pytest.raises(PolicyError, match=f"include.*{name}"):
            tops(name)


def test_an_images_disk_keeps_links_and_drops_what_is_dangerous(tmp_path):
    root = plant(tmp_path / "root", {"bin/tool": "", "secret": ""})
    (root / "bin/tool").chmod(0o4711)
    (root / "out").symlink_to(plant(tmp_path / "private", {"canary": ""}))
    os.mkfifo(root / "fifo")
    files = listing(disks.image_disk("name", str(root), can_change=True))
    assert sorted(files) == ["/bin", "/bin/tool", "/out", "/secret"]
    assert (files["/bin/tool"], files["/out"][0][0]) == (("-rwx--x--x", "1000/1000"), "l")
    (root / "secret").unlink()
    assert "/secret" not in listing(disks.image_disk("name", str(root), can_change=True))


@pytest.mark.parametrize("damage", ["cut", "removed", "record", "unseen"])
def test_a_corrupt_cache_is_named_and_then_built_again(tmp_path, damage):
    def build():
        return disks.image_disk("name", str(plant(tmp_path / "root", {"file": "text"})), can_change=False)

    record = build()
    disk, before = record.path("disk"), record.path("disk").stat()
    disk.chmod(stat.S_IRUSR | stat.S_IWUSR)
    if damage == "record":
        (cache.directory() / f"{record.name}.json").write_text("{")
    elif damage == "removed":
        disk.unlink()
    else:
        disk.write_bytes(bytes(before.st_size if damage == "unseen" else 100))
        os.utime(disk, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(BackendUnavailableError, match=r"(?s)cache is corrupt.*isolate setup firecracker"):
        record.check(thoroughly=True) if damage == "unseen" else build()
    assert "/file" in listing(build())


@pytest.mark.parametrize(
    ("version", "advisories"),
    [
        ("1.12.1", ["1386"]),
        ("1.13.2", ["5747"]),
        ("1.14.0", ["1386", "5747"]),
        ("1.14.4", []),
        ("1.15.1", []),
    ],
)
def test_a_release_with_a_known_advisory_warns_once(tmp_path, version, advisories):
    program = plant(tmp_path, {"firecracker": f"#!/bin/sh\necho Firecracker v{version}"}) / "firecracker"
    program.chmod(0o755)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert programs.find(str(program)) == programs.find(str(program)) == str(program)
    assert len(caught) == bool(advisories)
    assert [
        n for n in ("1386", "5747") for warning in caught if f"2026-{n}" in str(warning.message)
    ] == advisories


def test_another_program_is_refused():
    with pytest.raises(BackendUnavailableError, match=r"not Firecracker 1\.8 or later"):
        programs.find("true")


@pytest.mark.parametrize("device", ["absent", "/dev/null"])
def test_a_host_without_kvm_is_told_so(monkeypatch, tmp_path, device):
    monkeypatch.setattr(programs, "KVM", str(tmp_path / device))
    with pytest.raises(BackendUnavailableError, match=r"(?s)needs KVM.*virtualisation"):
        programs.check_kvm()


def test_the_limits_size_the_machine():
    assert Size.of(Limits(memory="400MiB", cpus=0.5)) == Size(cpus=1, memory_mib=506)
    assert Size.of(Limits(memory="1000TiB", cpus=1000)) == Size.of(Limits(memory=None))


@pytest.mark.parametrize("options", [{"kernel": 5}, {"include": "gcc"}, {"boot_timeout": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(PolicyError, match="Firecracker"):
        Firecracker(**options)
