"""What needs no security module. Nothing here loads a profile."""

import errno
import os
import re
import sys
from unittest import mock

import pytest

from isolate import Policy, PolicyError, Sandbox, UnsupportedError
from isolate.backends.support.launcher import installation, installer
from isolate.describe import labels
from isolate.linux import lsm
from isolate.profiles import mac
from isolate.profiles.mac import install
from isolate.shared.constants import ROOT_CAPABILITIES
from tests.cli.command import isolate


@pytest.mark.parametrize(
    "fields",
    [
        *({"apparmor": bad} for bad in ("", True, "a\n", "a\0", "a b", "a//&b", ":ns:a", "unconfined")),
        *({"selinux": bad} for bad in ("", 1, "type:isolate_t", "a_t\n", "u:r:t s0")),
        {"apparmor": "isolate", "selinux": "isolate_t"},
    ],
    ids=str,
)
def test_a_malformed_label_is_refused(fields):
    with pytest.raises(PolicyError, match=f"^{next(iter(fields))}"):
        Policy(**fields)


@pytest.mark.parametrize(("field", "name"), [("apparmor", "absent-1"), ("selinux", "u:r:absent_t:s0:c1,c2")])
def test_the_file_and_the_flag_reach_the_policy(field, name, tmp_path):
    (path := tmp_path / "policy.toml").write_text(f"{field} = '{name}'")
    assert getattr(Policy.from_file(path), field) == name
    for arguments in ("--policy", path), (f"--{field}", name):
        done = isolate("run", *arguments, "-c", "print('ran')")
        assert (done.returncode, done.stdout) == (125, b"")
        assert done.stderr.startswith(f"isolate: {field}: ".encode())


def test_another_backend_is_refused_before_it_launches():
    class Other:
        name = "other"

        def launch(self, plan, cleanup):
            pytest.fail("It was launched.")

    with pytest.raises(UnsupportedError, match=r"^apparmor: the other backend"):
        Sandbox(Other(), apparmor="isolate").run("1")


@pytest.mark.parametrize(
    "label", [None, "unconfined", "isolate-x (enforce)", "isolate (unconfined)", "a//&isolate (mixed)"]
)
def test_the_agents_word_does_not_count(label):
    policy = Policy(apparmor="isolate")
    labels.check_applied(policy, "isolate//&unconfined (enforce)", refusal=2)
    with pytest.raises(UnsupportedError, match=r"^apparmor: "):
        labels.check_applied(policy, label, refusal=0)


def test_each_group_of_rules_has_its_reason():
    for text in mac.apparmor(), installer.profile("/usr/bin/runsc"):
        groups = [group.splitlines()[0] for group in re.split(r"\n\n|{\n", text) if group.startswith("  ")]
        assert len(groups) > 10
        assert [line for line in groups if not line.startswith("  #")] == []
    assert [group for group in mac.selinux().split("\n\n") if not group.startswith(";")] == []


def test_the_profiles_allow_just_the_capabilities_that_root_keeps():
    wanted = " ".join(ROOT_CAPABILITIES).lower()
    assert re.findall(r"capability (.*),", mac.apparmor()) == [wanted, "setpcap"]
    assert re.findall(r"cap_userns \((.*?)\)", " ".join(mac.selinux().split())) == [f"{wanted} setpcap"]


def test_show_covers_this_python_and_spells_out_patterns():
    text = isolate("mac", "show", "apparmor", "--name", "own", "--write", "/srv/a *,/").stdout.decode()
    assert "\nprofile own flags=" in text
    assert r"  /srv/a\x20\x2a\x2c{,/,/**} rwlkmix," in text
    assert sys.prefix.startswith("/usr") or f"  {os.path.realpath(sys.prefix)}/bin{{" in text


@pytest.mark.parametrize(
    "words", ["apparmor --read data", "apparmor --write /a/..", "apparmor --name ../a", "selinux --read /a"]
)
def test_show_refuses_bad_flags(words):
    done = isolate("mac", "show", *words.split())
    assert (done.returncode, done.stdout) == (2, b"")


@pytest.mark.parametrize("abi", ["3.0", "4.0"])
def test_only_apparmor_4_is_given_the_userns_rule(abi, tmp_path, monkeypatch):
    (tmp_path / "abi").mkdir()
    (tmp_path / "abi" / abi).touch()
    monkeypatch.setattr(mac, "APPARMOR_DIRECTORY", str(tmp_path))
    text = installer.profile(None)
    assert f"abi <abi/{abi}>," in text
    holders = [part.split()[0] for part in text.split("\nprofile ") if "  userns," in part]
    assert holders == (["isolate-launcher-build"] if abi == "4.0" else [])


def test_the_launchers_first_line_fits_the_kernels_buffer():
    assert len(installation.script("/usr/bin/env", "/usr/bin/python3")) < 256


@pytest.mark.skipif(lsm.has_apparmor(), reason="it would be installed")
@pytest.mark.parametrize("kind", ["apparmor", "launcher"])
def test_nothing_is_installed_without_apparmor(kind):
    done = isolate("mac", "install", kind)
    assert (done.returncode, b"nothing was installed" in done.stderr) == (125, True)


def test_somebody_elses_profile_is_not_replaced(tmp_path, monkeypatch):
    loaded = []
    monkeypatch.setattr(install, "APPARMOR_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(install, "check_apparmor", lambda: None)
    monkeypatch.setattr(install, "_run", lambda *argv, input: loaded.append(input))
    (tmp_path / "theirs").write_text("profile theirs {}")
    with pytest.raises(PolicyError, match="another name"):
        install.apparmor("theirs", mac.apparmor("theirs"))
    assert (loaded, (tmp_path / "theirs").read_text()) == ([], "profile theirs {}")
    for text in installer.profile(None), mac.apparmor(), mac.apparmor(read=["/srv"]):
        assert install.apparmor("ours", text).read_text() == loaded.pop() == text


def test_a_profile_that_does_not_load_leaves_the_earlier_file(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "APPARMOR_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(install, "check_apparmor", lambda: None)
    monkeypatch.setattr(install, "_find", lambda program: "true")
    path = install.apparmor("ours", mac.apparmor())
    monkeypatch.setattr(install, "_find", lambda program: "false")
    with pytest.raises(UnsupportedError, match="refused"):
        install.apparmor("ours", mac.apparmor(read=["/srv"]))
    assert (list(tmp_path.iterdir()), path.stat().st_mode) == ([path], 0o100644)
    assert path.read_text() == mac.apparmor()


@pytest.mark.parametrize("failing", [(install, "apparmor"), (os, "fsync")], ids=["profile", "disk"])
def test_a_failed_install_leaves_the_earlier_launcher(tmp_path, monkeypatch, failing):
    def files():
        return {path: path.lstat().st_ino for path in tmp_path.rglob("*")}

    monkeypatch.setattr(installer, "HOME", str(tmp_path))
    monkeypatch.setattr(installer, "RUNSC_LINK", f"{tmp_path}/runsc")
    monkeypatch.setattr(installer, "_check_only_root_can_change", lambda path: None)
    monkeypatch.setattr(installer.installation, "directory", lambda: f"{tmp_path}/release")
    monkeypatch.setattr(installer.installation, "sources", lambda: {"module.py": ""})
    monkeypatch.setattr(install, "check_apparmor", lambda: None)
    monkeypatch.setattr(install, "apparmor", lambda name, text: None)
    for runsc in "/bin/false", "/bin/true":
        assert installer.install(runsc).is_file()
    earlier = files()
    monkeypatch.setattr(*failing, mock.Mock(side_effect=OSError(errno.ENOSPC, "No space")))
    with pytest.raises(UnsupportedError, match="No space"):
        installer.install(None)
    assert files() == earlier
    assert (tmp_path / "runsc").samefile("/bin/true")
