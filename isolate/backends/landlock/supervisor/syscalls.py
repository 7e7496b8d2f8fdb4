"""The thread that answers the calls that `profiles/landlock.toml` marks "ask"."""

from __future__ import annotations

import errno
import select
import time

from ....linux.process_tree import ProcessTree
from .attributes import Attributes
from .notify import Call, Listener
from .opening import Opening
from .peers import NotYet, Processes, Sockets
from .settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ...support.messages import SupervisorOrders

_SECONDS_TO_RETRY = 0.01


class SyscallHandler:
    def __init__(
        self, listener: Listener, family: ProcessTree, orders: SupervisorOrders, etc: int | None
    ) -> None:
        self._listener = listener
        self._stopped = False
        self._postponed: list[Call] = []
        settings = Settings(etc, list(orders["grants"]))
        handlers: dict[str, Callable[[Call], None]] = {
            **Opening(family, orders["shared_memory"], orders["made_up"], settings).handlers(),
            **Attributes(orders["writable"]).handlers(),
            **Processes(family).handlers(),
            "connect": Sockets(orders["top"]).connect,
        }
        self._handlers = {number: handlers[name] for name, number in orders["calls"].items()}

    def stop(self) -> None:
        """Leave every further call waiting."""
        self._stopped = True

    def serve(self) -> None:
        poll = select.poll()
        poll.register(self._listener.fd, select.POLLIN)
        retried = 0.0
        while not self._stopped:
            events = poll.poll(_SECONDS_TO_RETRY * 1000 if self._postponed else None)
            if events and events[0][1] & select.POLLHUP:
                return
            if events and (call := self._listener.receive()) and not self._stopped:
                self._answer(call)
            if self._postponed and time.monotonic() > retried + _SECONDS_TO_RETRY:
                waiting, self._postponed, retried = self._postponed, [], time.monotonic()
                for call in waiting:
                    self._answer(call)

    def _answer(self, call: Call) -> None:
        try:
            self._handlers[call.number](call)
        except NotYet:
            self._postponed.append(call)
        except OSError as error:
            call.finish(error.errno or errno.EACCES)
        finally:
            call.release()
