"""What E2B's routes parse: a client's messages, gzip and build steps, and a guest's answers."""

import contextlib
import gzip
import json

from isolate import Network, SandboxError
from isolate.formats.dockerfile import parse
from isolate.formats.place import UnreadableError
from isolate.policy.network import rules_of
from isolate.service.e2b import helper, network, rpc
from isolate.service.e2b.dockerfile import BASE_IMAGE, Dockerfile
from isolate.service.e2b.fields import Fields
from isolate.service.e2b.results import Results
from isolate.service.e2b.uploads import Gunzip

_OFFERED = Network(["*.a.test", "db.test:5432", "192.0.2.0/24:*"], {"db.test": "10.0.0.5"})


def e2b_network(data):
    try:
        rules = network.allowed(_OFFERED, rpc.only_message(data), has_internet=True)
    except (SandboxError, ValueError):
        return
    assert all(map(rules_of(_OFFERED).covers, rules.allowed))


def e2b_steps(data):
    with contextlib.suppress(SandboxError):
        written = Dockerfile(Fields.parse(data).get("steps", []), "owner")
        with contextlib.suppress(UnreadableError):
            *uploads, last = parse(str(written), "Dockerfile").stages
            assert len(uploads) == len(written.archives)
            assert {each.name for each in last.instructions} <= {"RUN", "USER", "WORKDIR", "ENV", "COPY"}
        images = [line.split()[1] for line in str(written).splitlines() if line.startswith("FROM")]
        assert images == ["scratch"] * len(written.archives) + [BASE_IMAGE]


def e2b_gzip(data):
    gunzip, step = Gunzip(), 1 + len(data) // 3
    with contextlib.suppress(SandboxError):
        pieces = [piece for at in range(0, len(data), step) for piece in gunzip.feed(data[at : at + step])]
        gunzip.finish()
        assert b"".join(pieces) == gzip.decompress(data)


def e2b_answers(data):
    with contextlib.suppress(OSError):
        line = Results("python").line_for({"application/json": helper.answer_in(data)})
        assert line is None or line["type"] == "result"


_STEPS = [
    {"type": "RUN", "args": ["echo a\nb", "root"]},
    {"type": "ENV", "args": ["A", 'b"$PATH\\']},
    {"type": "WORKDIR", "args": ["a b"]},
    {"type": "USER", "args": ["app:0"]},
    {"type": "COPY", "args": ["*.py", "/a/", "", "0644"], "filesHash": "0a"},
]
SEEDS = {
    e2b_network: (
        rpc.envelope(
            {"denyOut": ["0.0.0.0/0"], "allowOut": ["b.a.test", "*.test", "192.0.0.0/8", "db.test"]}
        ),
    ),
    e2b_steps: (json.dumps({"steps": _STEPS}),),
    e2b_gzip: (gzip.compress(b"text " * 99, mtime=0),),
    e2b_answers: ('{"value": {"isolate.e2b": {"chart": {}, "type": 1}}}', '{"errno": 2, "message": "gone"}'),
}
