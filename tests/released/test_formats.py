"""What the release f8b648f wrote, or read, still opens whole. Never write these files again."""

import json
import stat
from pathlib import Path

from click.testing import CliRunner

from isolate import Limits, Mount, Network, Policy, Sandbox
from isolate.cli import main

HERE = Path(__file__).parent


def test_a_policy_file():
    assert Policy.from_file(HERE / "policy-1.toml") == Policy(
        workdir="/project",
        allow_root=True,
        require=["landlock"],
        mounts=[Mount(HERE, "/project", "copy", exclude=["*.snapshot"], readonly=["*.toml"])],
        network=Network(["example.test", "*.example.test:8443"]),
        limits=Limits(memory=512 << 20, cpus=1.5, processes=64, disk=10**8, timeout=None, lifetime=600),
        env={"CI": "true"},
    )


def test_a_snapshot():
    with Sandbox(restore=HERE / "format-1.snapshot") as sb:
        script = "cat link shut/in ~/note /tmp/note; ./tool; test a/text -ef a/same -a -p pipe -a -d a/empty"
        assert sb.shell(script).check().stdout == "h\u00e9llo\nx\nhome\ntmp\nran\n"
        assert [stat.S_IMODE(sb.files.stat(name).mode) for name in ("tool", "shut")] == [0o750, 0o500]
        assert sb.files.stat("a/text").modified == 1_700_000_000


def keys_of(value, prefix=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, prefix)}
    members = value.items() if isinstance(value, dict) else ()
    return {key for name, item in members for key in (prefix + name, *keys_of(item, f"{prefix}{name}."))}


def test_the_reports_keep_their_version_and_keys():
    def printed(*words, input=None):
        return json.loads(CliRunner().invoke(main, [*words, "--json"], input=input).stdout)

    with Sandbox() as sb:
        reports = {"result": sb.run("1/0"), "describe": sb.describe(), "verify": sb.verify()}
    reports = {name: report.to_dict() for name, report in reports.items()}
    reports["audit"] = printed("audit", "--as", "dockerfile", "-", input="FROM scratch\n")
    reports["doctor"] = printed("doctor")
    for line in (HERE / "report-keys.txt").read_text().splitlines():
        name, *keys = line.split()
        assert (reports[name]["version"], set(keys) - keys_of(reports[name])) == (1, set()), name
