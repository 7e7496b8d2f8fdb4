"""The C halves of `signal` and `socket`. The Python halves import `enum`, which would slow every start."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    import socket
else:
    import _signal as signal
    import _socket as socket

__all__ = ["signal", "socket"]
