"""Readies the fork server's memory for being copied.

Page faults are a third of what a start costs. A child pays for each page that it first writes to, if only to
count a reference, so it should have little to free, and should make its new objects side by side.
"""

from __future__ import annotations

import gc
import sys

from ....shared import libc

# Of Python's allocator for small objects.
_BLOCK_SIZES = range(48, 513, 16)
_OPEN_SPACE = 8192
_MOST_PLUGS = 20_000
_HUGE_PAGE = 2 * 1024 * 1024
_MADV_COLLAPSE = 25
_HELD_ARENAS, _OBJECTS_PER_HOLD = 32 * 1024 * 1024, 1024

_plugs: list[bytes] = []


def prime(*, is_large: bool) -> None:
    if is_large:
        _use_huge_pages()
    # Each child would otherwise drop what these caches hold, entry by entry.
    sys.path_importer_cache.clear()
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()
    for size in _BLOCK_SIZES:
        _plug_gaps(size)
    # What is here now is shared with every child. Collecting it would copy its pages into each.
    gc.freeze()


def hold_arenas() -> list[bytes]:
    """Keep the result while importing. New objects then lie together, and so can go into huge pages.

    Python would map each arena of 1 MiB as it is needed, between libraries. An empty one it unmaps.
    """
    size = _BLOCK_SIZES[-1]
    return [bytes(size - sys.getsizeof(b"")) for _ in range(_HELD_ARENAS // size)][::_OBJECTS_PER_HOLD]


def _use_huge_pages() -> None:
    """A fork and an exit then count references for many pages at once. A write still copies a small page."""
    with open("/proc/self/smaps", "rb") as file:
        mappings = file.read().split(b"\nVmFlags:")[:-1]
    for mapping in mappings:
        head, _, fields = mapping.partition(b"\nSize:")
        addresses, _, _, _, inode = head.rpartition(b"\n")[2].split()[:5]
        start, end = (int(address, 16) for address in addresses.split(b"-"))
        in_use = int(fields.partition(b"\nAnonymous:")[2].split()[0]) * 1024
        # One that is half empty would grow.
        if inode == b"0" and in_use >= max(_HUGE_PAGE, (end - start) * 3 // 4):
            try:
                libc.call("madvise", start, end - start, _MADV_COLLAPSE)
            except OSError:
                continue  # before Linux 6.1, or with no huge page free


def _plug_gaps(size: int) -> None:
    """Fill the scattered holes that freed objects of this size have left, until new ones lie in a row.

    With pandas preloaded, that takes a start from 1,330 page faults to 990, and saves a tenth of its CPU
    time. With nothing preloaded it saves 30 faults. An `id` is an address, which only tells when to stop.
    """
    length, in_a_row, last = size - sys.getsizeof(b""), 0, 0
    for _ in range(_MOST_PLUGS):
        _plugs.append(bytes(length))
        in_a_row = in_a_row + size if id(_plugs[-1]) == last + size else 0
        last = id(_plugs[-1])
        if in_a_row >= _OPEN_SPACE:
            return
