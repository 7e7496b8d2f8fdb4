"""A real Debian image, run as it was built: its services, its package manager and its checkout."""

import pytest

from isolate import Sandbox
from tests.support import built
from tests.waiting import seconds

from . import computer

AS_ROOT = {
    "su": f"""
su {computer.USER} -c 'id -un' | grep -x {computer.USER}
sudo -u postgres id -un | grep -x postgres
""",
    "postgresql": """
service postgresql start
echo 'import psycopg; print(*psycopg.connect().execute("select 6 * 7").fetchone())' |
    su postgres -c python3 | grep -x 42
service postgresql stop
""",
    "sshd": f"""
service ssh start
su {computer.USER} -c '
    ssh-keygen -q -t ed25519 -N "" -f ~/.ssh/id_ed25519
    cp ~/.ssh/*.pub ~/.ssh/authorized_keys
    ssh -tt -o StrictHostKeyChecking=no localhost "echo \\$(id -un; tty)"' | grep '{computer.USER} /dev/pts/'
""",
    "apt-get": """
mkdir -p /tmp/made/tool/DEBIAN /tmp/made/tool/usr/bin /tmp/made/repository
cd /tmp/made
printf 'Package: own-tool\\nVersion: 1\\nArchitecture: all\\nMaintainer: Someone\\nDescription: A tool\\n' \\
    > tool/DEBIAN/control
printf '#!/bin/sh\\nuseradd --system own-tool\\n' > tool/DEBIAN/postinst
chmod 755 tool/DEBIAN/postinst
install -m 4755 /usr/bin/id tool/usr/bin/own-tool
dpkg-deb --build tool repository/tool.deb
cd repository
{ cat ../tool/DEBIAN/control; echo Filename: ./tool.deb; echo "Size: $(stat -c %s tool.deb)"
  echo "SHA256: $(sha256sum < tool.deb | cut -d' ' -f1)"; } > Packages
python3 -m http.server -b 127.0.0.1 8123 >/dev/null 2>&1 &
until (: </dev/tcp/127.0.0.1/8123) 2>/dev/null; do sleep 0.1; done
echo 'deb [trusted=yes] http://127.0.0.1:8123/ ./' > /etc/apt/sources.list
apt-get update
apt-get install -y own-tool
test "$(stat -c %a /usr/bin/own-tool)" = 4755
id own-tool
apt-get remove -y --purge own-tool iputils-ping
""",
}

pytestmark = pytest.mark.timeout(seconds(400))


@pytest.fixture(scope="module")
def image(backend, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, built.cache(tmp_path_factory.mktemp("cache"), patch):
        yield computer.archive()


@pytest.fixture(scope="module")
def debian(backend, image):
    with Sandbox(backend, image=image, as_built=True) as sandbox:
        yield sandbox


@pytest.mark.parametrize("name", AS_ROOT)
def test_what_root_does(debian, name):
    debian.shell(f"set -e -o pipefail\n{AS_ROOT[name]}", user="root").check()


def test_sudo(debian):
    assert "Permission denied" in debian.exec(["cat", "/etc/shadow"]).stderr
    result = debian.exec(["sudo", "head", "-c5", "/etc/shadow"])
    if difference := next((each for each in debian._core.plan.differences if each.name == "set_id"), None):
        assert result.hint == difference.text
    else:
        assert result.stdout == "root:"


def test_the_checkout(debian):
    assert debian.run("import os; os.getcwd()").value == computer.CHECKOUT
    assert debian.shell("git mv src lib && git status --short").stdout == "R  src/total.c -> lib/total.c\n"


@pytest.mark.parametrize(
    "script", ["service postgresql start", "sudo id", f"git -C {computer.CHECKOUT} status"]
)
def test_without_it_the_hint_says_so(make, image, script):
    assert "as_built=True" in make(image=image, allow_root=True).shell(script, user="root").hint
