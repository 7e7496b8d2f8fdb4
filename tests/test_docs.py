"""The manual's examples work, its links lead somewhere, and its reference is the whole public surface."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from isolate import Policy
from isolate.cli import main
from tests import surface
from tests.backends import require
from tests.host import CHECKOUT, plant
from tests.network.conftest import internet  # noqa: F401  (no example reaches a real host)
from tests.support import docs


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def _reader(tmp_path, monkeypatch):
    """What the examples take the reader to have."""
    require("process")
    monkeypatch.chdir(plant(tmp_path / "reader", {"project/.git/hooks/hook": "", "project/.git/config": ""}))
    monkeypatch.delenv("ISOLATE_BACKEND", raising=False)
    monkeypatch.setenv("ISOLATE_CACHE", str(tmp_path / "cache"))
    for name in ("API_KEY", "MY_KEY"):
        monkeypatch.setenv(name, "the key")


@each([page for page in docs.pages_with("python") if page.name not in docs.FRAMEWORKS])
@pytest.mark.usefixtures("_reader")
def test_python(page, internet, serve, index, capsys):  # noqa: F811
    if 'Sandbox("gvisor"' in "".join(docs.blocks(page, "python")):
        require("gvisor")
    api = internet.host(serve("api.example.com", tls=True), 443)
    index.add("rich", "13.0")
    docs.run_python(page)
    if shown := "".join(docs.blocks(page, "output")):
        assert [line for line in capsys.readouterr().out.splitlines() if line] == shown.splitlines()
    if page.name == "data-chat.md":
        assert Path("chart.png").read_bytes().startswith(b"\x89PNG")
    if page.name == "network.md":
        assert api.seen[0].headers["Authorization"] == "Bearer the key"


@each(docs.pages_with("console"))
@pytest.mark.usefixtures("_reader")
def test_console(page):
    prelude = f'isolate() {{ {shlex.quote(sys.executable)} -m isolate "$@"; }}\n'
    env = {**os.environ, "PYTHONPATH": str(CHECKOUT)}
    for step in "".join(docs.blocks(page, "console")).split("$ ")[1:]:
        command, _, expected = step.partition("\n")
        assert (
            subprocess.check_output(["bash", "-c", prelude + command], env=env, input="", text=True)
            == expected
        )


@pytest.mark.usefixtures("_reader")
def test_policies_and_json(tmp_path):
    policies = [block for page in docs.PAGES for block in docs.blocks(page, "toml")]
    assert policies
    for block in policies:
        assert (
            Policy.from_file(plant(tmp_path / "reader", {"policy.toml": block}) / "policy.toml") != Policy()
        )
    assert all(json.loads(block) for page in docs.PAGES for block in docs.blocks(page, "json"))


def test_commands_use_only_flags_and_sessions_that_exist():
    scripts = "".join(block for page in docs.PAGES for block in docs.blocks(page, "sh"))
    lines = re.findall(r'(?:^|-m |-v )isolate(?:\)")? (.*)', scripts, re.MULTILINE)
    assert len(lines) > 10
    for line in lines:
        command, words = main, shlex.split(line, comments=True)
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        command.make_context("isolate", words)
    noxfile = (CHECKOUT / "noxfile.py").read_text()
    named = re.findall(r"(?:nox|tests/run) -s ([\w-]+)", "".join(page.read_text() for page in docs.PAGES))
    assert [name for name in named if f"def {name.replace('-', '_')}(session" not in noxfile] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", docs.BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_link_leads_somewhere_and_each_page_is_linked():
    linked = {CHECKOUT / "README.md"}
    for page in docs.PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", docs.BLOCK.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page.name, link)
            assert not anchor or anchor in anchors(target), (page.name, link)
            linked |= {target} - {page}
    assert set(docs.PAGES) <= linked


def test_the_reference_is_the_public_surface():
    assert surface.PAGE.read_text() == surface.page(), "If it is meant, run `python -m tests.surface`."
    source = "".join(path.read_text() for path in (CHECKOUT / "isolate").rglob("*.py"))
    assert set(re.findall(r"\bISOLATE_[A-Z_]+", source)) == set(re.findall(r"ISOLATE_\w+", surface.page()))
