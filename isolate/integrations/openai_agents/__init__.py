"""A sandbox client for the OpenAI Agents SDK."""

from ...errors import needs_extra

with needs_extra("openai-agents"):
    from .client import IsolateSandboxClient, IsolateSandboxClientOptions

__all__ = ["IsolateSandboxClient", "IsolateSandboxClientOptions"]
