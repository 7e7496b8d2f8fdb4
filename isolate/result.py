"""What the code did."""

from __future__ import annotations

import base64
import codecs
import math
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs

from .errors import SandboxError, printable

_JSON_VERSION = 1
# Larger integers are beyond what `json` will write.
_LARGEST_JSON_INTEGER = 2**4096

_DENIALS = {
    "not-allowed": "it is not on the list. Network(allow=[{entry!r}]) would allow it.",
    "private-address": "its address is not public. Network(allow=[{entry!r}], "
    "hosts={{{host!r}: {address}}}) would allow it.",
    "restricted": "restrict() took it off the list, and only a new sandbox can have it again.",
    "own-service": "the service that runs this sandbox listens there, and no policy allows that.",
    "mismatch": "the Host header or TLS server name names it on a connection to another host.",
    "certificate": "its certificate failed verification. SSL_CERT_FILE on the host can name its authority.",
    "malformed": "the request was malformed, too long or too slow.",
}
_DENIALS_SHOWN = 5
_MOST_CHARACTERS = 20_000
# A line up to its last carriage return, where that starts a redraw.
_REDRAWN = r"(?m)^.*\r(?![\x00-\x1a]|\Z)(?:\x1b\[[02]?K)?"

EventKind = Literal["stdout", "stderr", "output"]


class _ShortRepr(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        is_huge = abs(x) > _LARGEST_JSON_INTEGER
        return f"<int of {x.bit_length()} bits>" if is_huge else super().repr_int(x, level)


def _repr_of_data(data: object) -> str:
    try:
        return repr(data)
    except ValueError:  # Python refuses to spell an integer of thousands of digits
        return _ShortRepr().repr(data)


@attrs.frozen
class ErrorInfo:
    """An exception that the code did not catch."""

    name: str
    message: str
    traceback: str


@attrs.frozen
class Usage:
    """Seconds on the host's clock, CPU seconds, and the peak resident bytes of the largest process."""

    wall_time: float
    cpu_time: float
    peak_memory: int


@attrs.frozen
class Denial:
    """A connection that the proxy refused. As text, it says which setting would allow it.

    Attributes:
        host: Empty, with port 0, if the request was too malformed to name one.
        port: 0 if the name was only looked up.
        reason: "not-allowed", "private-address", "restricted", "mismatch", "certificate", "malformed" or
            "own-service". More may come.
        address: For "private-address", what the name resolved to, if it was looked up here.
    """

    host: str
    port: int
    reason: str
    address: str | None = attrs.field(default=None, eq=False)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        entry = host if self.port in (0, 80, 443) else f"{host}:{self.port}"
        address = repr(self.address) if self.address else "ADDRESS"
        explanation = _DENIALS.get(self.reason, self.reason).format(entry=entry, host=host, address=address)
        if host and not self.port:
            ports = f" For a port other than 80 and 443, write '{host}:PORT'." * (
                self.reason == "not-allowed"
            )
            return f"Network access to {host} was denied: {explanation}{ports}"
        return f"Network access {f'to {host}:{self.port} ' if host else ''}was denied: {explanation}"


@attrs.frozen(kw_only=True)
class Result:
    """The outcome of one call. The code can forge all of it but the host's deadline, limits and denials.

    Attributes:
        stdout_bytes: The output; its head and tail if there was more than `limits.output`.
        value: The last expression of a Python cell if it is plain data, else None.
        outputs: Mappings from MIME type to data, as in Jupyter.
        error: The uncaught Python exception, if any.
        exit_code: 128+N for signal N, 127 for a missing program, 126 for one that cannot be started.
        reason: "exit", "exception", "signal", "timeout", "cpu" or "memory". More may come.
        truncated: Whether any output was left out.
        state_lost: Whether the interpreter had to be replaced, taking its variables with it.
        out_of_memory: Whether a process was killed at `limits.memory` during the call. The rest may have gone
            on, as in a pipeline, so `reason` need not be "memory".
        denials: What the proxy refused the sandbox during the call: the first 100, each once.
    """

    stdout_bytes: bytes = b""
    stderr_bytes: bytes = b""
    value: Any = attrs.field(default=None, repr=_repr_of_data)
    outputs: list[Mapping[str, Any]] = attrs.field(factory=list, repr=_repr_of_data)
    error: ErrorInfo | None = None
    exit_code: int
    reason: str
    truncated: bool = False
    state_lost: bool = False
    out_of_memory: bool = False
    usage: Usage
    denials: tuple[Denial, ...] = ()
    _hint: str = attrs.field(default="", repr=False)
    # Each kind in its turn, with how many of its bytes or outputs there had been by the end of that turn.
    _order: tuple[tuple[EventKind, int], ...] = attrs.field(default=(), repr=False, eq=False)

    @property
    def stdout(self) -> str:
        """`stdout_bytes` as text, with bad UTF-8 replaced."""
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        """`stderr_bytes` as text, with bad UTF-8 replaced."""
        return self.stderr_bytes.decode(errors="replace")

    @property
    def events(self) -> list[tuple[EventKind, Any]]:
        """In order, as `(kind, data)`: text for "stdout" and "stderr", and one of `outputs` for "output"."""
        streams = {"stdout": self.stdout_bytes, "stderr": self.stderr_bytes}
        decoders = {kind: codecs.getincrementaldecoder("utf-8")("replace") for kind in streams}
        rest: dict[EventKind, int] = {
            "stdout": len(self.stdout_bytes),
            "stderr": len(self.stderr_bytes),
            "output": len(self.outputs),
        }
        done = dict.fromkeys(rest, 0)
        events: list[tuple[EventKind, Any]] = []
        for kind, end in (*self._order, *rest.items()):
            start, done[kind] = done[kind], max(end, done[kind])
            if kind == "output":
                events += ((kind, output) for output in self.outputs[start:end])
            elif text := decoders[kind].decode(streams[kind][start:end], final=end >= rest[kind]):
                events.append((kind, events.pop()[1] + text if events and events[-1][0] == kind else text))
        return events

    @property
    def ok(self) -> bool:
        """Whether the code ran to its end and exited with 0."""
        return self.reason == "exit" and self.exit_code == 0

    @property
    def hint(self) -> str:
        """The policy's part in a failure: the denials, and the setting that was the likely cause."""
        return " ".join(self._advice())

    def check(self) -> Result:
        """Return this result if it is `ok`, and raise `ExecutionError` if not."""
        if not self.ok:
            raise ExecutionError(self)
        return self

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON. Bytes are `{"$bytes": base64}`; NaN is `{"$float": "nan"}`, and infinity likewise."""
        return {
            "version": _JSON_VERSION,
            "ok": self.ok,
            "exit_code": self.exit_code,
            "reason": self.reason,
            "stdout": self.stdout,
            "stderr": self.stderr,
            "value": _to_json(self.value),
            "outputs": _to_json(self.outputs),
            "error": self.error and _to_json(attrs.asdict(self.error)),
            "truncated": self.truncated,
            "state_lost": self.state_lost,
            "out_of_memory": self.out_of_memory,
            "usage": attrs.asdict(self.usage),
            "denials": [attrs.asdict(each, filter=lambda _, got: got is not None) for each in self.denials],
        }

    def to_text(self, max_chars: int = _MOST_CHARACTERS) -> str:
        """What to show a model: the output, the error and the hint, with control characters escaped."""
        return self._text(max_chars, printable)

    def _text(self, max_chars: int, escape: Callable[[str], str]) -> str:
        if max_chars < 1:
            raise ValueError(f"max_chars must be positive, not {max_chars}")
        parts = [_words_of(data) if kind == "output" else data for kind, data in self._shown()]
        if self.error and self.error.traceback not in self.stderr:
            parts.append(self.error.traceback)
        parts += (f"[{note}]" for note in self._notes())
        whole = "\n".join(part.replace("\r\n", "\n").removesuffix("\n") for part in parts if part)
        # Escaping is slow, so it is spared for what cannot be kept.
        kept = whole if len(whole) <= 4 * max_chars else whole[: 2 * max_chars] + whole[-2 * max_chars :]
        text = escape(_without_surrogates(kept))
        if len(text) <= max_chars and kept is whole:
            return text
        # The notes and the error come last, so the tail is what must survive.
        gap = f"\n[... cut from {len(whole) + len(text) - len(kept)} characters ...]\n"
        room = max_chars - len(gap)
        if room < 2:
            return text[-max_chars:]
        return text[: room // 3] + gap + text[room // 3 - room :]

    def _shown(self) -> list[tuple[EventKind, Any]]:
        """The events, with only the last state of each progress bar."""
        shown: list[tuple[EventKind, Any]] = []
        latest: dict[EventKind, int] = {}
        for kind, data in self.events:
            if kind != "output" and "\r" in data:
                if kind in latest and re.match(r"\r+[^\r\n]", data):  # it redraws a line of an earlier event
                    shown[latest[kind]] = kind, "".join(shown[latest[kind]][1].rpartition("\n")[:2])
                data = re.sub(_REDRAWN, "", data.rstrip("\r"))
            latest[kind] = len(shown)
            shown.append((kind, data))
        return shown

    def __str__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        """How a notebook shows it. Nothing of the code's can run in the page."""
        from .host.rendering import page

        is_told = self.error is not None and self.error.traceback in self.stderr
        ending = [self.error.traceback] if self.error and not is_told else []
        ending += (f"[{note}]\n" for note in self._notes())
        return page(self._shown(), "".join(ending))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """How IPython shows it as text."""
        from .host.rendering import safe_text

        printer.text(self._text(_MOST_CHARACTERS, safe_text))

    def _notes(self) -> list[str]:
        notes = []
        if self.truncated:
            notes.append("Some output was left out: it passed limits.output.")
        if self.reason in ("exit", "signal") and self.exit_code:
            killed = f"Killed by signal {self.exit_code - 128}. " if self.reason == "signal" else ""
            notes.append(f"{killed}Exit code {self.exit_code}.")
        if self.state_lost:
            notes.append("The interpreter was replaced: earlier variables and imports are gone.")
        return [*notes, *self._advice()]

    def _advice(self) -> list[str]:
        lines = list(map(str, self.denials[:_DENIALS_SHOWN]))
        if len(self.denials) > _DENIALS_SHOWN:
            lines.append(f"{len(self.denials) - _DENIALS_SHOWN} more connections were denied.")
        if self.out_of_memory and self.reason != "memory":
            lines.append("A process was killed during the call: the sandbox ran out of limits.memory.")
        return [*lines, self._hint] if self._hint else lines


def _words_of(output: Mapping[str, Any]) -> str:
    """The `repr` of IPython's `Markdown` and `Latex` names only the class."""
    text = str(output.get("text/plain", ""))
    source = output.get("text/markdown") or output.get("text/latex")
    return str(source) if source and (not text or text.startswith("<IPython.")) else text


def _without_surrogates(text: str) -> str:
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _to_json(value: Any) -> Any:
    if isinstance(value, str):
        return _without_surrogates(value)
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, int) and abs(value) > _LARGEST_JSON_INTEGER:
        return {"$int": hex(value)}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, Mapping):
        return {_without_surrogates(key): _to_json(item) for key, item in value.items()}
    return value


class ExecutionError(SandboxError):
    """Raised by `Result.check()` for a result that is not `ok`."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return self.result.to_text(max_chars=2000)
