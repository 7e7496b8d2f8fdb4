import subprocess
import sys
from importlib.metadata import metadata

import pytest

# Each adapter's extra, and the package that it imports.
EXTRAS = {
    "autogen": "autogen_core",
    "deepagents": "deepagents",
    "google-adk": "google",
    "harbor": "harbor",
    "inspect-ai": "inspect_ai",
    "openai-agents": "agents",
    "pydantic-ai": "pydantic_ai",
    "swe-rex": "swerex",
}


@pytest.mark.parametrize(("extra", "package"), EXTRAS.items())
def test_a_missing_framework_gives_the_install_command(extra, package):
    code = (
        f"import sys; sys.modules[{package!r}] = None; import isolate.integrations.{extra.replace('-', '_')}"
    )
    complaint = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert complaint.endswith(f"pip install 'isolate-sandbox[{extra}]'\n")
    assert extra in metadata("isolate-sandbox").get_all("Provides-Extra")
