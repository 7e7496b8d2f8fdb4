"""From a policy to a `Plan`: the guest's file system and environment, worked out without any privilege."""

from .plan import Difference, Plan

__all__ = ["Difference", "Plan"]
