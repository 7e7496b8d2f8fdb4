"""What a rich output may hold. The guest keeps to this, and the host checks that it did."""

from __future__ import annotations

from . import plain

TEXT_TYPES = ("text/plain", "text/html", "text/markdown", "text/latex", "image/svg+xml")
# These travel as bytes, which must begin as their format does.
IMAGE_SIGNATURES = {"image/png": b"\x89PNG\r\n\x1a\n", "image/jpeg": b"\xff\xd8\xff", "image/gif": b"GIF8"}
PLOTLY_TYPE = "application/vnd.plotly.v1+json"
VEGA_LITE_TYPES = tuple(f"application/vnd.vegalite.v{version}+json" for version in "456")
TABLE_TYPE = "application/vnd.dataresource+json"
JSON_TYPES = ("application/json", PLOTLY_TYPE, *VEGA_LITE_TYPES, TABLE_TYPE)

# Counted for each entry besides its data, so that a flood of tiny ones is bounded too.
ENTRY_COST = 64


def cost(mime_type: str, data: object) -> int | None:
    """What an entry takes of the output limit, or None if it is not allowed."""
    if mime_type in TEXT_TYPES and type(data) is str:
        return ENTRY_COST + len(data.encode("utf-8", "surrogatepass"))
    if mime_type in IMAGE_SIGNATURES and type(data) is bytes and data.startswith(IMAGE_SIGNATURES[mime_type]):
        return ENTRY_COST + (len(data) + 2) // 3 * 4  # as base64
    if mime_type in JSON_TYPES and isinstance(data, (dict, list)):
        try:
            size = len(plain.encode([[[data]]]))  # as deep as it lies in a reply
        except plain.NotPlain:
            return None
        return ENTRY_COST + max(size, plain.ITEM_SIZE * plain.count_items(data))
    return None
