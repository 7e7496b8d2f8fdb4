"""Answers that are well framed, and false."""

import contextlib
import json
import os
import struct
import warnings

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from isolate import InstallError, Mount, Network, ProtocolError, SandboxError, SnapshotError
from isolate.shared import fingerprints, frames, plain
from isolate.shared.constants import MOST_CONNECTIONS, MOST_LOOKUPS
from isolate.shared.multiplexer import QUESTIONS, STDIN, STDOUT
from tests.host import memory_below
from tests.waiting import eventually

from .agent import CLOSE, CONTENT, DIRECTORY, END, OUTCOME, entry, message, saved, survey
from .conftest import OUTPUT
from .test_every_operation import OPERATIONS, needs

HUGE = 10**5000  # too long for `str`
INFO = {"name": "a", "kind": "file", "size": 0, "mode": 0, "modified": 0.0}
FILE = ("file", 0o644, 4, 0, 0, 1)


def replying(reply, stream=b""):
    return lambda request: (request.write(STDOUT, stream), request.finish(reply))


def surveyed(name, fingerprint=(1, 2, 3, 4)):
    return {"value": fingerprints.pack({name: fingerprint})}


def with_content(stream):
    """It lists one file, and then sends this as its content."""

    def act(request):
        is_survey = request.fields["task"]["action"] == "fingerprints"
        (replying(surveyed("a")) if is_survey else replying({}, stream))(request)

    return act


def empty_dicts(count):
    """Five bytes each here, and more than seventy in memory."""
    return struct.pack("!BI", ord("l"), count) + plain.encode({}) * count


def record_of(key, encoded):
    return plain.encode({key: None})[:-5] + encoded


TOP = entry(kind="directory")
LIES = {
    "a pickle": ("run", replying(b"\x80\x04N.")),
    "a value that is not plain": ("run", replying({"value": b"?"})),
    "a value past the limit": ("run", replying({"value": plain.encode(bytes(OUTPUT))})),
    "a value nested too deep": ("run", replying({"value": struct.pack("!BI", ord("l"), 1) * 5000})),
    "a script as output": ("run", replying({"outputs": [{"application/javascript": "x"}]})),
    "half an error": ("run", replying({"error": {"name": "SystemExit"}})),
    "an errno as text": ("read", replying({"error": {"errno": "2", "message": "", "filename": None}})),
    "a verdict": ("run", lambda request: request.tell({**OUTCOME, "verdict": "timeout"})),
    "a process id": ("spawn", lambda request: request.tell({"pid": HUGE})),
    "a listing that climbs": ("list", replying({"value": [{**INFO, "name": ".."}]})),
    "a listing with a path": ("list", replying({"value": [{**INFO, "name": "../canary"}]})),
    "a size": ("list", replying({"value": [{**INFO, "size": HUGE}]})),
    "names that are numbers": ("upload", replying({"value": [HUGE]})),
    "a change outside": ("changes", replying(surveyed("../canary"))),
    "an absolute change": ("changes", replying(surveyed("/canary"))),
    "an unseen change outside": ("changes", replying(surveyed("a/../../canary", ("unseen", 13)))),
    "more changes than numbers": ("changes", replying({"value": ("a\0b", bytes(28), {})})),
    "a download that climbs": ("download", replying({}, TOP + entry("..", "canary") + CONTENT + END + CLOSE)),
    "a download with a path": ("download", replying({}, TOP + entry("../canary") + CONTENT + END + CLOSE)),
    "a download through a link": (
        "download",
        replying({}, TOP + entry("up", kind="link", target="..") + entry("up", "canary") + CONTENT + END),
    ),
    "content with no end": ("mark", with_content(CONTENT)),
    "content with a bad end": ("mark", with_content(frames.pack(frames.END, payload=plain.encode("x")))),
    "content of two files": ("mark", with_content(frames.pack(frames.END, payload=plain.encode((0, 0))) * 2)),
    "half a download": ("download", replying({}, TOP + entry("a") + CONTENT)),
    "a mount that climbs": ("sync", lambda r: r.finish(survey(r, {"..": DIRECTORY, "../canary": FILE}))),
    "a mount through a link": (
        "sync",
        lambda r: r.finish(survey(r, {"a": ("link", *FILE[1:]), "a/b": FILE})),
    ),
    "a snapshot of elsewhere": ("snapshot", replying({}, saved(b"/etc/passwd") + CLOSE)),
    "a snapshot that climbs": (
        "snapshot",
        lambda r: replying({}, saved(r.fields["task"]["path"].encode() + b"/../a"))(r),
    ),
    "a file past its size": (
        "snapshot",
        lambda r: replying({}, saved(r.fields["task"]["path"].encode(), size=1) + CONTENT)(r),
    ),
    "half a snapshot": ("snapshot", replying({})),
    "a fork of elsewhere": ("fork", replying({}, saved(b"/etc/passwd") + CLOSE)),
    "a fork that empties": (
        "fork",
        lambda r: replying({}, saved(r.fields["task"]["path"].encode(), "emptied") + CLOSE)(r),
    ),
    "half a record": ("fork", replying({}, frames.pack(frames.MESSAGE, payload=b"\0") + CLOSE)),
    "half a fork": ("fork", replying({})),
}


@pytest.mark.parametrize(("operation", "act"), LIES.values(), ids=LIES)
def test_a_lie_ends_the_sandbox_and_leaves_no_file(against, folder, operation, act):
    sb = against(act, **needs(operation, folder))
    with pytest.raises(ProtocolError):
        OPERATIONS[operation](sb, folder)
    assert (sb.alive, os.listdir(folder)) == (False, [])


def test_a_mount_takes_no_file_that_was_not_asked_for(against, folder):
    def act(request):
        if request.fields["task"]["action"] == "survey":
            request.finish(survey(request, {"a": FILE}))
        else:
            replying({}, message({"path": "../canary", "stamp": FILE, "target": ""}) + CONTENT + END)(request)

    with pytest.raises(ProtocolError, match="without being asked for"):
        against(act, mounts=[Mount(folder, "/data", mode="rw")]).sync()


@pytest.mark.parametrize(
    ("operation", "reply", "room"),
    [
        ("run", record_of("outputs", empty_dicts(OUTPUT - 10)), 24 * OUTPUT),
        ("run", plain.encode({"value": empty_dicts(OUTPUT - 10)}), 24 * OUTPUT),
        ("read", record_of("value", empty_dicts(1 << 20)), 24 << 20),
    ],
    ids=["outputs", "value", "answer"],
)
def test_a_reply_cannot_swell_in_memory(against, folder, operation, reply, room):
    sb = against(replying(reply))
    with memory_below(room), pytest.raises(ProtocolError):
        OPERATIONS[operation](sb, folder)


@pytest.mark.parametrize(
    ("operation", "head", "error"),
    [
        ("read", lambda path: b"", OSError),
        ("download", lambda path: TOP + entry("a"), OSError),
        ("snapshot", lambda path: saved(path + b"/a", size=2**60), SnapshotError),
    ],
    ids=["read", "download", "snapshot"],
)
def test_an_endless_file_stops_at_the_disk_limit(against, folder, operation, head, error):
    def act(request):
        request.write(STDOUT, head(request.fields["task"]["path"].encode()))
        for _ in range(48):
            request.write(STDOUT, frames.pack(frames.DATA, payload=bytes(frames.MAX_DATA)))
        request.finish({})

    with pytest.raises(error, match=r"max_bytes|limits\.disk"):
        OPERATIONS[operation](against(act), folder)
    assert os.listdir(folder) == []


def question(**fields):
    return frames.pack(
        frames.OPEN, 1, 0, plain.encode({"name": "tool", "arguments": (), "keywords": {}, **fields})
    )


@pytest.mark.parametrize(
    "questions",
    [
        question(name="eval"),
        question(arguments=[1]),
        question(arguments=([{}] * 200_000,)),
        frames.pack(frames.OPEN)[:6] + b"\xff" * 4,
    ],
    ids=["not offered", "malformed", "swelling", "huge"],
)
def test_a_false_question_reaches_no_tool(against, questions):
    calls = []
    sb = against(
        lambda request: request.write(QUESTIONS, questions),
        tools={"tool": lambda *given: calls.append(given)},
    )
    with pytest.raises(ProtocolError):
        sb.run("tool()")
    assert not calls


def test_answers_that_are_never_read_do_not_pile_up(against):
    sb = against(lambda r: r.write(QUESTIONS, question() * 1000), tools={"tool": lambda: bytes(500_000)})
    with memory_below(32 << 20), pytest.raises(ProtocolError, match="too many tool calls"):
        sb.run("tool()")


def connection(id, **more):
    return frames.pack(frames.OPEN, id, 0, plain.encode({"op": "connect", **more}))


@pytest.mark.parametrize(
    "sent",
    [
        b"".join(connection(2 * n) for n in range(1, MOST_CONNECTIONS + 2)),
        connection(2, host="elsewhere.test"),
        connection(2, host="example.test", port=1 << 64),
        connection(2, op="resolve", name=1),
        b"".join(connection(2 * n, op="resolve", name="other.test") for n in range(1, MOST_LOOKUPS + 2)),
        connection(4) + connection(2),
        connection(2) + CLOSE[:2] + (2).to_bytes(4) + CLOSE[6:],
    ],
    ids=["too many", "with arguments", "no port", "no name", "too many names", "an old id", "closed by it"],
)
def test_the_proxy_takes_no_false_connection(against, sent):
    with pytest.raises(ProtocolError):
        against(lambda request: request.send(sent), network=Network(["example.test"])).run("1")


def test_the_proxy_holds_to_its_list_whatever_the_agent_relays(against, serve):
    listed, canary = serve("listed.test"), serve("canary.test")

    def act(request):
        request.send(connection(2, host="127.0.0.1", port=canary.port))
        for id, server in (4, canary), (6, listed):
            head = f"GET http://127.0.0.1:{server.port}/ HTTP/1.1\r\nHost: 127.0.0.1:{server.port}\r\n\r\n"
            request.send(connection(id) + frames.pack(frames.DATA, id, STDIN, head.encode()))
        eventually(lambda: listed.seen)
        request.finish()

    result = against(act, network=Network([f"127.0.0.1:{listed.port}"])).run("1")
    assert (len(listed.seen), canary.seen, [denial.port for denial in result.denials]) == (
        1,
        [],
        [canary.port],
    )


@pytest.mark.parametrize(
    "facts",
    [b"[" * 100_000, b"1" * 5000, json.dumps({"installed": {}, "executable": "--index-url=x"}).encode()],
    ids=["nested", "a number", "an option"],
)
def test_a_false_python_gets_no_install(against, facts):
    with pytest.raises(InstallError):
        against(replying(None, facts)).install("absent")


keys = st.sampled_from(
    [*INFO, "value", "errno", "message", "filename", "error", "outputs", "/data", "files", ""]
)
scalars = st.sampled_from([None, True, 0, -1, 2, 0.0, float("nan"), "", "file", "\ud800\0\x1b", b"", ()])
data = st.recursive(
    scalars | st.builds(lambda: HUGE),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=6,
)


@settings(
    derandomize=True, max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.sampled_from(["run", "read", "list", "upload", "download", "changes", "sync", "snapshot"]),
    st.dictionaries(st.sampled_from(["value", "errno", "message", "error", "outputs"]), data, max_size=2),
)
def test_any_reply_gives_a_result_or_a_typed_error(against, folder, operation, reply):
    sb = against(replying(reply), **needs(operation, folder))
    with (
        contextlib.suppress(SandboxError, OSError),
        warnings.catch_warnings(action="ignore"),
        contextlib.closing(sb),
    ):
        outcome = OPERATIONS[operation](sb, folder)
        if operation == "run":
            json.dumps(outcome.to_dict(), allow_nan=False)
        str(outcome)
    assert os.listdir(folder) == []


def test_a_call_whose_sandbox_dies_between_the_outcome_and_the_last_output_is_not_ok(against):
    def act(request):
        request.write(STDOUT, b"the first half")
        request.tell(OUTCOME)
        request.hang_up()

    result = against(act).shell("true")
    assert (result.ok, result.reason, result.state_lost) == (False, "signal", True)
    assert result.stdout == "the first half"
