"""The image store: from a reference to an unpacked tree, by way of a cache addressed by digest."""

from .image import Image
from .resolution import pull, resolve

__all__ = ["Image", "pull", "resolve"]
