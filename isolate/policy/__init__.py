"""What a sandbox may do. Everything is closed by default, and nothing changes after creation."""

from .limits import Limits
from .mount import Mount
from .network import Network, Secret
from .policy import Policy, PolicyFields

__all__ = ["Limits", "Mount", "Network", "Policy", "PolicyFields", "Secret"]
