"""In this process, which has the frameworks loaded and keeps them off the network."""

import runpy

import pytest

from tests.backends import require
from tests.conformance import targets
from tests.test_examples import EXAMPLES


@pytest.mark.parametrize("default", ["process", "landlock"])  # the latter's workdir is not /workspace
@pytest.mark.parametrize(
    "name",
    [
        "inspect_eval",
        "pydantic_agent",
        "deep_agent",
        "openai_agent",
        "swe_rex_agent",
        "adk_agent",
        "autogen_agent",
    ],
)
def test_the_agent_works_in_the_sandbox(name, default, capsys, monkeypatch):
    with targets.prepare(default) as chosen:
        monkeypatch.setenv("ISOLATE_BACKEND", require(chosen))
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert "sum: 42\n" in capsys.readouterr().out
