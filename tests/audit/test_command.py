import json
import sys

import pytest

from tests.cli.command import isolate


def test_the_text_and_the_exit_codes(audit):
    result = isolate("audit", audit.write("Dockerfile", "FROM a\nUSER root\n"))
    assert (result.returncode, result.stderr) == (1, b"")
    said = result.stdout.decode().splitlines()
    assert said[:3] == [
        "Dockerfile:2: medium: image [root]",
        "    The last USER is 'root', so the code runs as root.",
        "    Fix: Run as an ordinary user: end the stage with `USER 10001`.",
    ]
    assert said[-1] == "1 finding in Dockerfile."
    assert isolate("audit", "-", input=b"FROM a\nUSER 1\n").returncode == 0
    result = isolate("audit", "--json", "absent.yaml")
    assert (result.returncode, result.stdout) == (2, b"")
    assert b"absent.yaml: No such file" in result.stderr


def test_the_json(audit):
    report = audit.report("-", input='{"services": {"web": {"image": "a", "privileged": true}}}')
    assert (report["version"], report["kind"], report["target"]) == (1, "compose", "<stdin>")
    assert [item["severity"] for item in report["findings"]] == ["high", "medium", "low", "low", "low"]
    first = report["findings"][0]
    assert (first["rule"], first["subject"]) == ("privileged", "service web")
    assert first["place"] == {"file": "<stdin>", "line": 1, "field": None}


def test_the_kind_is_told_by_content_or_directory(audit):
    assert audit.report(audit.write("recipe", "# a note\n\nfrom a"))["kind"] == "dockerfile"
    assert audit.report(audit.write("stack", "services: {a: {}}"))["kind"] == "compose"
    audit.write("app/Containerfile", "FROM a")
    assert audit.report("app")["kind"] == "dockerfile"
    audit.write("app/docker-compose.yml", "services: {a: {}}")
    assert audit.report("app")["kind"] == "compose"
    assert audit.report("app", "--as", "dockerfile")["kind"] == "dockerfile"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["empty"], "It has none of compose.yaml"),
        (["binary"], "not text"),
        (["large"], "over 1 MiB"),
        (["a-container"], "ISOLATE_ENGINE is `none`"),
        (["../x", "--as", "container"], "not the name or id of a container"),
        (["Dockerfile", "-e", "A=1"], "--env does not apply"),
        (["Dockerfile", "Dockerfile"], "Only Compose files can be merged"),
    ],
)
def test_unusable_targets(audit, arguments, said):
    for name, data in (
        ("empty/x", b""),
        ("binary", b"\x7fELF\0"),
        ("large", b"#" * 2**21),
        ("Dockerfile", b"FROM a"),
    ):
        audit.write(name, data)
    assert said in audit.error(*arguments)


def test_a_missing_extra(audit, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    assert "pip install 'isolate-sandbox[audit]'" in audit.error(audit.write("Dockerfile", "FROM a"))


def test_the_input_cannot_drive_the_terminal_or_forge_a_line(audit):
    hostile, escaped = "\x1b]0;x\x07\x9b\u202e\r\nNo findings", r"\x1b]0;x\x07\x9b\u202e\r\nNo findings"
    name = audit.write("a\x1b\n.yaml", json.dumps({"services": {hostile: {"cap_add": [hostile]}}}))
    for output in audit.run(name).output, audit.error(audit.write("b.yaml", json.dumps({hostile: 1}))):
        assert escaped in output
        assert output.replace("\n", "").isprintable()
        assert "\nNo findings" not in output
    assert audit.run(name, "--json").output.replace("\n", "").isprintable()
    assert audit.report(name)["findings"][0]["subject"] == f"service {hostile}"
