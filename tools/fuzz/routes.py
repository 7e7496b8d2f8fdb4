"""What the service's own routes and its client parse. `targets` registers these."""

import asyncio
import contextlib
import os
import tempfile

from isolate import ExecutionError, Network, Result, Usage
from isolate.service.api import routes
from isolate.service.api.exchange import Exchange
from isolate.service.client import portable_files
from isolate.service.core.refusal import Refusal
from isolate.service.protocol import failures, streams, values
from isolate.service.server.bodies import MOST_BODY
from isolate.shared import Violation, frames, plain

_MOST_BODY = 4096


def route_request(data):
    """A request line, and then its body, which comes in pieces."""
    line, _, body = data.partition(b"\n")
    method, _, path = line.decode(errors="replace").partition(" ")
    pieces = [body[at : at + 7] for at in range(0, len(body), 7)]

    async def receive():
        return {"type": "http.request", "body": pieces.pop(0) if pieces else b"", "more_body": bool(pieces)}

    async def parse():
        operation, _ = routes._route(method, path)
        kind = streams.STREAM if operation.flows == "in" else streams.JSON
        scope = {"headers": [(b"content-type", kind)], MOST_BODY: _MOST_BODY}
        with contextlib.closing(Exchange(scope, receive, None)) as exchange:
            arguments = await exchange.arguments()
            with contextlib.suppress(TypeError):
                operation.check(arguments)
                assert arguments.keys() <= operation.parameters.keys()
            content = await exchange.read_all()
        assert content == (body.partition(b"\n")[2] if kind == streams.STREAM else b"")
        # Whatever was understood can be said again.
        assert values.encode(values.decode_arguments(again := values.encode(arguments))) == again

    with contextlib.suppress(Refusal):
        asyncio.run(parse())


def service_reply(data):
    def parsed(step):
        decoder = streams.Decoder(_MOST_BODY)
        parts = [part for at in range(0, len(data), step) for part in decoder.feed(data[at : at + step])]
        records = [part for part in parts if isinstance(part, dict)]
        assert all(isinstance(failures.rebuild(record.get("error")), Exception) for record in records)
        return b"".join(part for part in parts if isinstance(part, bytes)), [*map(list, records)]

    with contextlib.suppress(Violation):
        assert parsed(3) == parsed(len(data) + 1)


def tree_on_another_system(data):
    with tempfile.TemporaryDirectory() as folder:
        os.makedirs(parent := f"{folder}/a/b")
        unpacker = portable_files.Unpacker("tree", f"{parent}/top", f"{parent}/top", 1000)
        with contextlib.suppress(Violation, OSError), contextlib.closing(unpacker):
            unpacker.feed(data)
            if unpacker.complete:
                unpacker.finish()
        assert (os.listdir(folder), os.listdir(f"{folder}/a")) == (["a"], ["b"])
        assert os.listdir(parent) in ([], ["top"])


def _entry(kind, *names):
    told = {"names": names, "kind": kind, "mode": 0o644, "modified": 1, "target": ".."}
    content = frames.pack(frames.DATA, payload=b"x") + frames.pack(frames.END)
    return frames.pack(frames.MESSAGE, payload=plain.encode(told)) + content * (kind == "file")


_VALUE = {"a": (b"x", float("inf"), 2**70), "$b": [None]}
_RESULT = Result(value=_VALUE, exit_code=1, reason="exit", usage=Usage(1, 1, 1))
_TREE = [("directory",), ("directory", "ab"), ("file", "ab", "cd"), ("link", "ef")]

SEEDS = {
    route_request: (
        b"POST /v1/sandboxes/a/run\n" + values.encode({"code": "1", "variables": _VALUE, "tools": b"x"}),
        b"POST /v1/sandboxes/a/restrict\n" + values.encode({"network": Network(["a.test"])}),
        b'POST /v1/sandboxes/a/files.write\n{"path": "a", "user": null}\ncontent\n',
        b'PUT /v1/sandboxes/a\n{"arguments": {"env": {}}, "idle": "1m", "labels": {"a": "b"}}',
    ),
    service_reply: (
        b'\n{"on_stdout":"a"}\n' + streams.content(b"1\n{}") + values.encode({"result": _RESULT}) + b"\n",
        *(
            values.encode({"error": failures.describe(error)}) + b"\n"
            for error in (OSError(2, "No such file", "a"), ExecutionError(_RESULT))
        ),
    ),
    tree_on_another_system: (b"".join(_entry(*each) for each in _TREE) + frames.pack(frames.CLOSE),),
}
