"""Ending threads, with the C half of `ctypes`. The Python half takes a third of a start in many images."""

from __future__ import annotations

import _ctypes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_c: Any = _ctypes
# What `ctypes` calls `c_ulong`, `py_object`, and a function of `pythonapi`.
_Number, _Object = (type("Argument", (_c._SimpleCData,), {"_type_": code}) for code in "LO")
_Function = type("Function", (_c.CFuncPtr,), {"_flags_": _c.FUNCFLAG_CDECL | _c.FUNCFLAG_PYTHONAPI})
_raise_in_thread = _Function(_c.dlsym(_c.dlopen(None), "PyThreadState_SetAsyncExc"))


def end_thread(thread: int) -> None:
    """Have it exit when it next runs Python code."""
    _raise_in_thread(_Number(thread), _Object(SystemExit))
