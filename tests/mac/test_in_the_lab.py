"""Each test is one boot, for some of `scenes`."""

import shutil
import subprocess

import pytest

from isolate.profiles import mac
from tests.lab.test_lab import CHECKOUT, RUN
from tools.runner import DAEMON_ROOT

from . import tools

pytestmark = pytest.mark.timeout(2400)


def play(folder, scenes, *options):
    shares = [f"--share={path}" for path in (folder, DAEMON_ROOT) if path.exists()]
    variables = f"--env=MAC_TOOLS={folder}", "--env=ISOLATE_TEST_SLOWDOWN=10"
    argv = [*RUN, *shares, *variables, *options, "--", "python", "-m", "tests.mac.scenes"]
    done = subprocess.run([*argv, *scenes], capture_output=True, text=True, cwd=CHECKOUT)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "scenes",
    [
        pytest.param(["apparmor:on"], marks=pytest.mark.lab, id="process"),
        pytest.param(["apparmor:options", "apparmor:podman"], marks=pytest.mark.lab_full, id="more"),
        pytest.param(["launcher:play"], marks=pytest.mark.lab_full, id="launcher"),
    ],
)
def test_apparmor(scenes, tmp_path):
    for part in "sbin", "etc":
        shutil.copytree(tools.apparmor() / part, tmp_path / part)
    play(tmp_path, ["apparmor:install", *scenes])


@pytest.mark.lab_full
def test_selinux(tmp_path):
    tools.selinux_policy(mac.selinux(), tmp_path)
    play(
        tmp_path,
        [f"selinux:{name}" for name in ("install", "on", "options", "podman")],
        "--kernel-arg=security=selinux",
    )
