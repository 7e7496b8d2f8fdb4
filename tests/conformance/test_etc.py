"""With no image, the guest has the public part of the host's /etc, and nothing else of it."""

import os

import pytest

from isolate import Mount
from isolate.host import etc_copy
from tests.host import plant, succeeding, token
from tests.support import etc

CANARY = token()


@pytest.fixture(scope="module")
def _root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    return root, etc.make_root(root, CANARY)


@pytest.fixture
def secrets(_root, monkeypatch):
    monkeypatch.setattr(etc_copy, "ROOT", str(_root[0]))
    return _root[1]


def public_files(sb):
    return sb.run(f"{{name: open('/etc/' + name).read() for name in {list(etc.PUBLIC)}}}").check().value


@pytest.mark.parametrize("allow_root", [False, True])
def test_what_a_package_shipped_is_shown_and_no_credential_is(make, secrets, allow_root):
    sb, user = make(allow_root=allow_root), {"user": "root"} if allow_root else {}
    assert public_files(sb) == etc.PUBLIC
    search = 'for name; do cat "/etc/$name"; done; grep -Rs "" /etc/tool /etc/ssl /etc/company'
    search += "; ls -lR /etc /.isolate/etc"
    seen = sb.exec(["sh", "-c", search, "sh", *etc.PUBLIC, *secrets], **user).stdout
    assert "as shipped" in seen
    assert CANARY not in seen


@pytest.mark.skipif(os.path.realpath("/usr/lib/ssl/certs") != "/etc/ssl/certs", reason="it is Debian's link")
def test_a_link_from_usr_leads_to_what_is_public(make, secrets):
    assert make().run("import os; os.listdir('/usr/lib/ssl/certs')").check().value == ["own.pem"]


def test_it_cannot_be_changed_for_the_next_sandbox(make, secrets):
    edits = [
        "echo x > /etc/tool/tool.conf",
        "chmod 0 /etc/tool/tool.conf",
        "touch /etc/tool/new",
        "rm /etc/hosts",
    ]
    assert succeeding(make(), edits) == []
    assert public_files(make()) == etc.PUBLIC


def test_root_can_add_and_replace_settings_in_its_own_sandbox(make, secrets):
    sb = make(allow_root=True)
    script = "cd /etc/tool; echo new > deep/new; sed -i s/as/not/ tool.conf; cat deep/new tool.conf"
    assert sb.shell(script, user="root").check().stdout == "new\nnot shipped\n"
    assert public_files(make()) == etc.PUBLIC


def test_a_mount_can_go_among_them(make, secrets, tmp_path):
    plant(tmp_path, {"own": "mine\n", "folder/own": "mine too\n"})
    sb = make(
        mounts=[Mount(tmp_path / "own", "/etc/tool/tool.conf"), Mount(tmp_path / "folder", "/etc/tool/new")]
    )
    assert public_files(sb) == etc.PUBLIC | {"tool/tool.conf": "mine\n"}
    assert sb.shell("cat /etc/tool/new/own; /etc/tool/deep/er/run").check().stdout == "mine too\nran\n"
