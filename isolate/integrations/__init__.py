"""One thin module for each agent framework. They use isolate's public interface only."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def _needs_extra(extra: str) -> Iterator[None]:
    """Wraps a module's imports from its framework, to say how to get one that is missing or too old."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"{error}. Install the extra: pip install 'isolate-sandbox[{extra}]'", name=error.name
        ) from error
