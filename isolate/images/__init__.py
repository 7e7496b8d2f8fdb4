"""The image store: from a reference to an unpacked tree, by way of a cache addressed by digest."""

from .image import Image
from .resolution import config_of, pull, resolve, tag

__all__ = ["Image", "config_of", "pull", "resolve", "tag"]
