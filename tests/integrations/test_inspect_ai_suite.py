"""Inspect's own checks of a sandbox provider. Some add accounts, so they need `allow_root`."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from isolate import Policy
from isolate.integrations.inspect_ai import IsolateConfig, IsolateSandboxEnvironment

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def sandbox_env(backend):
    config = IsolateConfig(backend=backend, policy=Policy(allow_root=True))
    environments = await IsolateSandboxEnvironment.sample_init("self_check", config, {})
    # Without `ps`, the checks that a timeout kills would pass whatever it did.
    assert "ps aux" in (await environments["default"].exec(["ps", "aux"])).stdout
    yield environments["default"]
    await IsolateSandboxEnvironment.sample_cleanup("self_check", config, environments, False)
