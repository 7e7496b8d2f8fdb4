"""A sandbox client for the OpenAI Agents SDK."""

from .. import _needs_extra

with _needs_extra("openai-agents"):
    from .client import IsolateSandboxClient, IsolateSandboxClientOptions

__all__ = ["IsolateSandboxClient", "IsolateSandboxClientOptions"]
