"""On Windows the package imports, reads policies, audits, and is a client of a Linux server. Under Wine."""

import json
import os
import subprocess

import pytest

from isolate import Policy, backends
from tests.host import CHECKOUT
from tests.service.serving import serving
from tools.runner import MissingError, windows

pytestmark = [pytest.mark.windows, pytest.mark.timeout(900)]  # The first run on a machine installs Wine.


@pytest.fixture(scope="module")
def wine():
    try:
        windows.prepare()
    except MissingError as error:
        if os.environ.get("ISOLATE_TEST_REQUIRE_ALL"):
            raise
        pytest.skip(str(error))
    with windows.running() as started:
        yield started


@pytest.fixture
def python(wine, tmp_path):
    command, env = wine

    def run(*arguments, status=0, **variables):
        argv = [*command, "-W", "error", *arguments]
        done = subprocess.run(
            argv, env=env | variables, cwd=tmp_path, input="", capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


def test_the_import_is_silent(python):
    done = python("-c", "import sys; from isolate import *; assert sys.platform == 'win32'")
    assert (done.stdout, done.stderr) == ("", "")


def test_a_policy_is_the_same_as_on_linux(python, tmp_path):
    # As Notepad saves it.
    text = '\ufeffworkdir = "/work"\r\n[env]\r\nCITY = "Zürich"\r\n[limits]\r\nmemory = "256MiB"\r\n'
    (tmp_path / "policy.toml").write_bytes(text.encode())
    script = """
from isolate import Limits, Policy
policy = Policy(workdir="/work", env={"CITY": "Z\\xfcrich"}, limits=Limits(memory="256MiB"))
assert Policy.from_file("policy.toml") == policy
print(ascii(policy))
"""
    assert python("-c", script).stdout.strip() == ascii(Policy.from_file(tmp_path / "policy.toml"))


def test_each_backend_says_that_it_needs_linux(python):
    script = """
import sys
from isolate import BackendUnavailableError, Sandbox
for name in [None, *sys.argv[1:]]:
    try:
        (Sandbox(name) if name else Sandbox()).run("1")
    except BackendUnavailableError as error:
        print(repr(str(error)))
"""
    names = [*backends.names_by_depth(), "strongest"]
    done = python("-c", script, *names)
    for name, line in zip([None, *names], done.stdout.splitlines(), strict=True):
        # An engine may be on another machine, so that backend asks only for its extra.
        assert ("Install the extra" if name == "container" else "needs Linux") in line
    assert done.stderr == ""


def test_the_command_has_its_help_and_refuses_to_run(python):
    assert "audit" in python("-m", "isolate", "--help").stdout
    refusal = python("-m", "isolate", "run", "-c", "1", status=125).stderr
    assert "needs Linux" in refusal
    assert "Traceback" not in refusal


@pytest.mark.parametrize(
    ("name", "text", "rule"),
    [
        ("Dockerfile", "FROM a\r\nUSER root\r\n", "root"),
        ("compose.yaml", "services:\r\n  a:\r\n    image: a\r\n    privileged: true\r\n", "privileged"),
        (
            "compose.yaml",
            "services: {a: {image: a, volumes: ['/var/run/docker.sock:/s', './x:/x']}}",
            "socket",
        ),
    ],
    ids=["dockerfile", "compose", "volumes"],
)
def test_audit(python, tmp_path, name, text, rule):
    (tmp_path / name).write_bytes(text.encode())
    report = json.loads(python("-m", "isolate", "audit", "--json", name, status=1).stdout)
    assert rule in report["findings"][0]["rule"]


def test_the_client_works_against_a_linux_server(python, tmp_path):
    (tmp_path / "server").mkdir()
    with serving(tmp_path / "server", '[policies.default]\nbackend = "process"') as server:
        script = f"Z:{CHECKOUT}/tests/service/windows_client.py"
        done = python(script, ISOLATE_URL=server.url, ISOLATE_TOKEN=server.token)
    assert (done.stdout.split(), done.stderr) == (["calls", "files", "processes", "asyncio"], "")
