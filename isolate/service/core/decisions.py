"""A log line, and a count, for each thing that the service decides."""

from __future__ import annotations

import json
import logging
from collections import Counter

logger = logging.getLogger("isolate.service")
logger.addHandler(logging.NullHandler())

counts: Counter[str] = Counter()


def log(decision: str, *, level: int = logging.INFO, **facts: object) -> None:
    """No fact may hold a token, an argument's value or a query. JSON keeps a client's text on its line."""
    counts[decision] += 1
    if logger.isEnabledFor(level):
        words = (f"{name}={json.dumps(fact)}" for name, fact in facts.items() if fact is not None)
        logger.log(level, "%s %s", decision, " ".join(words))
