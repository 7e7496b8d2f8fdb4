"""What a third party's backend is written with. It is provisional: it may change between releases."""

from ..plan import Difference, Plan
from ..plan.layout import Bind, Entry, Layout, Mask, Scratch
from .base import WATCHDOG, DescriptorStream, Guest, Wall
from .support.wrapped import agent_bundle, agent_command, launch_wrapped, open_source

__all__ = [
    "WATCHDOG",
    "Bind",
    "DescriptorStream",
    "Difference",
    "Entry",
    "Guest",
    "Layout",
    "Mask",
    "Plan",
    "Scratch",
    "Wall",
    "agent_bundle",
    "agent_command",
    "launch_wrapped",
    "open_source",
]
