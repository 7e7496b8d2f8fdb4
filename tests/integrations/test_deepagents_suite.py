"""LangChain's own checks of a deepagents sandbox."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from isolate import Sandbox
from isolate.integrations.deepagents import IsolateBackend

pytestmark = pytest.mark.anyio

# Where the suite disagrees with deepagents itself, whose own local backend fails the same checks.
OUTDATED = {
    "test_write_existing_file_fails": "deepagents' write now overwrites",
    "test_glob": "deepagents' glob now gives absolute paths",
    "test_glob_basic_pattern": "deepagents' glob now gives absolute paths",
    "test_glob_hidden_files_explicitly": "deepagents' glob now gives absolute paths",
    "test_glob_with_character_class": "deepagents' glob now gives absolute paths",
    "test_glob_with_question_mark": "deepagents' glob now gives absolute paths",
    "test_glob_with_directories": "deepagents' glob now leaves out directories",
}


@pytest.fixture(autouse=True)
def _expect_the_outdated_to_fail(request):
    if reason := OUTDATED.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


class TestSandbox(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, backend):
        with Sandbox(backend) as sandbox:
            yield IsolateBackend(sandbox)
