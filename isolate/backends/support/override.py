"""`typing_extensions.override` for the type checker alone, so that no caller's first start has to import it.

A backend's optional methods are found by their names, so a misspelt one would go unnoticed without it.
"""

from typing import TYPE_CHECKING

__all__ = ["override"]

if TYPE_CHECKING:
    from typing_extensions import override
else:

    def override(method):
        return method
