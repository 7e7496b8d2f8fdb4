"""The host's tools, as functions in the code's namespace.

Each call makes a socket pair, and hands one end to the agent's tool router through the tool socket. So
threads, forked children and interrupted calls can never read each other's answers.
"""

from __future__ import annotations

import builtins
import os
import struct

from ..shared import frames, plain
from ..shared.c_modules import socket
from . import late

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..shared.messages import ToolAnswer, ToolDescription, ToolOffer, ToolQuestion

_FOR_THE_CODEC: ToolQuestion = {"name": "", "arguments": (), "keywords": {}}


def install(namespace: dict[str, Any], tool_socket_fd: int, offer: ToolOffer) -> None:
    os.set_inheritable(tool_socket_fd, False)
    tool_socket = socket.socket(fileno=tool_socket_fd)
    for name, description in plain.decode(offer["descriptions"]).items():
        namespace[name] = _stand_in(name, tool_socket, offer)
        _describe(namespace[name], description)


def _stand_in(name: str, tool_socket: socket.socket, offer: ToolOffer) -> Callable[..., Any]:
    def ask(question: bytes) -> ToolAnswer:
        answer = _exchange(tool_socket, question, offer["max_data"] + frames.MAX_DATA)
        if answer is None:
            raise RuntimeError(f"{name}() runs on the host, which answers only while the call is running")
        if "error" in answer:
            raise _exception(**answer["error"])
        return answer

    def codec() -> Any:
        return late.load("data.inside", lambda: ask(plain.encode(_FOR_THE_CODEC))["data"])

    def encode(asked: ToolQuestion) -> bytes:
        try:
            return plain.encode(asked, offer["max_size"])
        except plain.TooLarge:
            raise
        except plain.NotPlain:
            pass
        data = codec().arguments_of(asked["arguments"], asked["keywords"], offer["max_data"])
        return plain.encode({**asked, "arguments": (), "keywords": {}, "data": data})

    def tool(*arguments: object, **keywords: object) -> Any:
        try:
            question = encode({"name": name, "arguments": arguments, "keywords": keywords})
        except TypeError as problem:
            raise TypeError(f"{name}() runs on the host, and cannot be sent this: {problem}") from None
        answer = ask(question)
        if "data" in answer:
            return codec().receive(answer["data"], offer["max_data"], f"the result of {name}()")
        return answer["value"]

    tool.__name__ = tool.__qualname__ = name
    return tool


def _describe(tool: Any, description: ToolDescription) -> None:
    """`inspect` takes a signature from `__wrapped__`. Importing it to make one would be slow."""
    tool.__doc__, tool.__module__ = description["doc"], "__main__"
    if not description["parameters"]:
        return
    scope: dict[str, Any] = {}
    exec(f"def model{description['parameters']}: pass", scope)
    tool.__wrapped__ = model = scope.pop("model")
    for name, text in description["annotations"].items():
        try:
            model.__annotations__[name] = eval(text, scope)
        except Exception:  # it names more than the built-in types
            model.__annotations__[name] = text
    tool.__annotations__ = model.__annotations__


def _exchange(tool_socket: socket.socket, question: bytes, max_size: int) -> ToolAnswer | None:
    ours, theirs = socket.socketpair()
    try:
        ours.settimeout(None)  # the code may have set a default
        try:
            tool_socket.sendmsg(
                [b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", theirs.fileno()))]
            )
        finally:
            theirs.close()
        ours.sendall(frames.pack(frames.OPEN, payload=question), socket.MSG_NOSIGNAL)
        decoder = frames.Decoder(max_size)
        while data := ours.recv(frames.MAX_DATA):
            for _, _, _, payload in decoder.feed(data):
                answer: ToolAnswer = plain.decode(payload)
                return answer
    except ConnectionError:
        pass
    finally:
        ours.close()
    return None


def _exception(name: str, base: str, message: str) -> BaseException:
    """One with the name and the text of the host's, which its built-in base catches."""
    members = {"__module__": "builtins", "__init__": Exception.__init__, "__str__": lambda self: message}
    kind: type[BaseException] = type(name, (getattr(builtins, base, Exception),), members)
    return kind(message)
