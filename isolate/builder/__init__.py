"""Building a Dockerfile into an image, with each RUN in a sandbox.

The Dockerfile, its context, its base images and all that comes out of a step are untrusted.
"""

from .api import build, build_async

__all__ = ["build", "build_async"]
