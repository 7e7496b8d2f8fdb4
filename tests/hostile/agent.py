"""A backend with no wall, whose agent is a thread that runs no code and sends whatever the test likes."""

import contextlib
import socket
import threading

from isolate.backends.base import DescriptorStream, Guest
from isolate.shared import frames, plain
from isolate.shared.multiplexer import REPLY, WINDOW
from isolate.shared.saved import pack as pack_saved
from tests.waiting import seconds

OUTCOME = {"exit_code": 0, "signal": 0, "cpu_time": 0.0, "peak_memory": 0}
REPORT = {"no_new_privs": 1, "seccomp": 2}
REPORT |= dict.fromkeys(("capabilities", "landlock", "processes", "disk", "label_refusal", "core_limit"), 0)
END, CLOSE = frames.pack(frames.END), frames.pack(frames.CLOSE)
CONTENT = frames.pack(frames.DATA, payload=b"evil")
DIRECTORY = ("directory", 0o755, 0, 0, 0, 0)


def message(record, channel=0):
    return frames.pack(frames.MESSAGE, channel, payload=plain.encode(record))


def entry(*names, kind="file", target=""):
    return message({"names": names, "kind": kind, "mode": 0o4777, "modified": 0, "target": target})


def saved(path, kind="file", size=0, target=b""):
    return pack_saved(kind, path, uid=0, gid=0, size=size, target=target)


class Request:
    """One of the host's, and the means of answering it."""

    def __init__(self, agent, id, fields):
        self.id, self.fields = id, fields
        self.send, self.hang_up = agent.socket.sendall, lambda: agent.socket.shutdown(socket.SHUT_RDWR)
        self._agent = agent
        self._sent = {}

    def tell(self, record):
        self.send(message(record, self.id))

    def write(self, lane, data):
        """As fast as the host's credit allows."""
        for at in range(0, len(data), frames.MAX_DATA):
            piece = data[at : at + frames.MAX_DATA]
            self._sent[lane] = self._sent.get(lane, 0) + len(piece)
            while self._sent[lane] > WINDOW + self._agent.credits.get((self.id, lane), 0):
                self._agent.listen()
            self.send(frames.pack(frames.DATA, self.id, lane, piece))

    def finish(self, reply=None, **outcome):
        if reply is not None:
            self.write(REPLY, reply if isinstance(reply, bytes) else plain.encode(reply))
        self.send(message({**OUTCOME, **outcome}, self.id) + frames.pack(frames.CLOSE, self.id))


class Impostor:
    """It answers the start, and the first survey of mirrored mounts, as a real one would.

    Every later request goes to `act`, and with `from_the_start` those do too. A fork of it is honest.
    """

    name = "impostor"

    def __init__(self, act, *, from_the_start=False, reply_timeout=None):
        self.credits = {}
        self.acted = threading.Event()
        self._act = act
        self._is_honest = not from_the_start
        self._reply_timeout = reply_timeout
        self._decoder = frames.Decoder(frames.MAX_REQUEST)
        self._waiting = []
        self._guest = None
        self._ended = set()

    def launch(self, plan, cleanup):
        if self._guest:
            return Impostor(None).launch(plan, cleanup)
        ours, self.socket = socket.socketpair()
        thread = threading.Thread(target=self._serve)
        cleanup.callback(self.socket.close)
        cleanup.callback(thread.join)
        cleanup.enter_context(ours)
        thread.start()
        self._guest = Guest(
            stream=DescriptorStream(ours.fileno(), ours.fileno()),
            mechanisms=dict.fromkeys(("memory", "processes", "disk"), "none needed"),
            last_words=str,
            mirror_size=1 << 20 if plan.granted_binds else None,
            reply_timeout=seconds(5),
        )
        if not self._is_honest:
            self.turn()
        return self._guest

    def turn(self):
        self._is_honest = False
        self._guest.reply_timeout = self._reply_timeout or self._guest.reply_timeout

    def listen(self):
        data = self.socket.recv(frames.MAX_DATA)
        if not data:
            raise ConnectionResetError
        for kind, id, lane, payload in self._decoder.feed(data):
            if kind == frames.OPEN:
                self._waiting.append(Request(self, id, plain.decode(payload)))
            elif kind in (frames.END, frames.MESSAGE):
                self._ended.add(id)
            elif kind == frames.CREDIT:
                self.credits[id, lane] = self.credits.get((id, lane), 0) + int.from_bytes(payload)

    def _serve(self):
        with contextlib.suppress(ConnectionError):
            while True:
                while not self._waiting:
                    self.listen()
                request = self._waiting.pop(0)
                if self._is_honest:
                    is_restore = request.fields.get("task", {}).get("action") == "restore"
                    while is_restore and request.id not in self._ended:
                        self.listen()
                    _answer_honestly(request)
                else:
                    self.acted.set()
                    self._act(request)


def _answer_honestly(request):
    if request.fields["op"] == "start":
        request.send(message(REPORT, request.id) + frames.pack(frames.CLOSE, request.id))
    elif request.fields["task"]["action"] == "survey":
        request.finish(survey(request, {}))
    else:
        request.finish({"value": {"done": {}, "failures": {}}})


def survey(request, files):
    tops = request.fields["task"]["mounts"]
    return {"value": {top: {"summary": len(files), "files": {"": DIRECTORY, **files}} for top in tops}}
