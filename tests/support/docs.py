"""The fenced blocks of the manual."""

import ast
import asyncio
import inspect
import re

from tests.host import CHECKOUT

PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")])
# Their examples need a framework, and run with the integrations.
FRAMEWORKS = (
    "autogen.md",
    "e2b.md",
    "google-adk.md",
    "swe-rex.md",
    "deepagents.md",
    "inspect.md",
    "openai-agents.md",
    "pydantic-ai.md",
    "smolagents.md",
)
BLOCK = re.compile(r"^```(.*)\n((?:.*\n)*?)```$", re.MULTILINE)


def blocks(page, language):
    return [code for info, code in BLOCK.findall(page.read_text()) if info == language]


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def run_python(page, **names):
    """A page's blocks run in turn and share their variables. As in a notebook, they may `await`."""
    for block in blocks(page, "python"):
        outcome = eval(compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        if inspect.iscoroutine(outcome):
            asyncio.run(outcome)
    return names
