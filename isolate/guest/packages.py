"""Where `install` puts packages, and how a Python that is already running comes to see them."""

from __future__ import annotations

import os
import sys


def enter(directory: str) -> None:
    """Do for a fork of the agent what PYTHONPATH does for a new Python."""
    sys.path.insert(0, directory)
    _read_path_files(directory)


def refresh(directory: str) -> None:
    """After an install."""
    sys.path_importer_cache.pop(directory, None)
    if "importlib" in sys.modules:
        sys.modules["importlib"].invalidate_caches()
    _read_path_files(directory)


def _read_path_files(directory: str) -> None:
    # An install writes this file only for packages that have .pth files.
    if os.access(f"{directory}/sitecustomize.py", os.F_OK):
        import site

        site.addsitedir(directory)
