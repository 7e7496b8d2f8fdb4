"""Each target takes any bytes. It passes if the parser refuses them with its own error, or is sound."""

import contextlib
import hashlib
import io
import ipaddress
import json
import os
import re
import ssl
import tarfile
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

from isolate import Compose, ComposeError, InstallError, Policy, PolicyError, Result, Usage
from isolate.audit import targets as setups
from isolate.formats.place import UnreadableError
from isolate.guest.magics import syntax
from isolate.host import rendering
from isolate.images import layers, reference
from isolate.images.budget import Budget
from isolate.images.image import Defect as BadImage
from isolate.images.streams import TarStream
from isolate.images.tree import Tree
from isolate.network import hello, socks
from isolate.network.streams import Rewound
from isolate.packages.target import Target
from isolate.plan.layout import Scratch
from isolate.plan.plan import Plan
from isolate.policy import addresses, values
from isolate.policy.rules import Rule
from isolate.session.calls import results
from isolate.session.calls.timeline import Timeline
from isolate.session.files.saving import Recorder
from isolate.shared import Violation, fingerprints, frames, plain
from isolate.shared.multiplexer import REPLY, STDOUT, WINDOW, Multiplexer
from isolate.shared.outputs import PLOTLY_TYPE, VEGA_LITE_TYPES
from isolate.shared.unpacking import Unpacker
from isolate.snapshots import archive
from isolate.snapshots.archive import Member
from tests.hostile.agent import CLOSE, CONTENT, END, OUTCOME, entry, message, saved
from tests.snapshots.files import PLACES, packed, unpacked
from tests.support import archives

from . import builds, e2b, routes, service
from . import data as codec


class Fuzzed(NamedTuple):
    check: object
    seeds: tuple


TARGETS = {}


def target(*seeds):
    """Register a check, with inputs to start from."""

    def register(check):
        TARGETS[check.__name__] = Fuzzed(
            check, tuple(s if isinstance(s, bytes) else s.encode() for s in seeds)
        )
        return check

    return register


def text_of(data):
    return data.decode(errors="surrogateescape")


@contextlib.contextmanager
def beside_a_canary():
    """A path to unpack at, so deep that a few `..` would still land in the temporary directory."""
    with tempfile.TemporaryDirectory() as folder:
        top = os.path.realpath(folder)
        os.makedirs(parent := f"{top}/a/b/c")
        Path(parent, "canary").write_text("intact")
        yield f"{parent}/top"
        assert [os.listdir(path) for path in (top, f"{top}/a", f"{top}/a/b")] == [["a"], ["b"], ["c"]]
        assert set(os.listdir(parent)) <= {"canary", "top"}
        assert Path(parent, "canary").read_text() == "intact"


@target(plain.encode({"a": [1, 2.5, None, True, (b"x", "é")], "b": {"c": -(2**70)}}))
def plain_data(data):
    with contextlib.suppress(Violation):
        value = plain.decode(data, items=50)
        assert plain.count_items(value) <= 50
        assert plain.encode(plain.decode(plain.encode(value))) == plain.encode(value)


@target(*codec.seeds())
def rich_data(data):
    codec.check(data)


@target(
    frames.pack(frames.DATA, 1, STDOUT, b"out")
    + frames.pack(frames.END, 1, REPLY)
    + message(OUTCOME, 1)
    + frames.pack(frames.CLOSE, 1),
    frames.pack(frames.OPEN, 2, 0, plain.encode({"op": "connect"}))
    + frames.pack(frames.CREDIT, 2, STDOUT, bytes(4)),
)
def stream(data):
    host = Multiplexer(is_host=True, max_accepted=2)
    host.open({})
    with contextlib.suppress(Violation):
        for at in range(0, len(data), 7):
            host.receive(data[at : at + 7])
            host.data_to_send()
            assert len(host.channels) <= 3
            assert all(
                0 <= lane.credit <= WINDOW for channel in host.channels.values() for lane in channel.lanes
            )


@target(
    plain.encode(
        {"value": plain.encode([1.5, b"x"]), "outputs": [{"text/html": "<b>a</b>", "image/gif": b"GIF8"}]}
    ),
    plain.encode(
        {"error": {"name": "E", "message": "m", "traceback": "t"}, "outputs": [{"application/json": [1]}]}
    ),
)
def reply(data):
    with contextlib.suppress(Violation):
        timeline = Timeline(4096)
        parts = results._parse_reply(data, 4096, timeline)
        result = Result(exit_code=0, reason="exit", usage=Usage(0, 0, 0), outputs=timeline.outputs, **parts)
        json.dumps(result.to_dict(), allow_nan=False).encode()
        (str(result) + result._repr_html_()).encode()


@target(
    '<p style="color:red"><b>a</b><img src="data:image/png;base64,AA=="><script>x</script>\x1b[31m\x1b]0;'
)
def markup(data):
    assert not re.search(r"\x1b(?!\[[0-9;]*m)|\x07", rendering.safe_text(text_of(data)))
    for bundle in rendering.safe_bundles([{"text/html": text_of(data)}]):
        outside_values = re.sub(r'="[^"]*"', "=", bundle.get("text/html", ""))
        assert not re.search(r"<(script|iframe|a|svg)[\s>]|<[^>]*\son\w+=", outside_values)


@target(
    '{"data": [{"type": "bar", "y": [1]}], "layout": {"template": {"data": {}}, "title": {"text": "<a>"}}}',
    '{"mark": "bar", "data": {"name": "d"}, "datasets": {"d": [{"a": 1}]}, "params": [{"bind": "scales"}]}',
)
def chart(data):
    with contextlib.suppress(json.JSONDecodeError, RecursionError):
        for kind in (PLOTLY_TYPE, VEGA_LITE_TYPES[0]):
            [bundle] = rendering.safe_bundles([{kind: json.loads(text_of(data), parse_int=float)}])
            json.dumps(bundle, allow_nan=False, ensure_ascii=False).encode()
            assert "url(" not in json.dumps([form for name, form in bundle.items() if name != "text/plain"])


@target("```py\n  x = !a {b} \\\n c\n  ''\n%d e\nf?\n```", "# a\n%%b c\nd", ">>> (1\n... %2)")
def cell(data):
    source = syntax.unwrapped(text_of(data))
    translated = syntax.translated(source)
    assert "run_cell_magic" in translated or translated.count("\n") == source.count("\n")


@target(
    entry(kind="directory")
    + entry("d", kind="directory")
    + entry("d", "f")
    + CONTENT
    + END
    + entry("d", "l", kind="link", target="../d/f")
    + CLOSE,
    entry(kind="directory") + entry("..", kind="directory") + entry("..", "canary") + CONTENT + END + CLOSE,
)
def download(data):
    with beside_a_canary() as top:
        unpacker = Unpacker(top, os.path.dirname(top), on_host=True, max_entries=100, max_bytes=1000)
        with contextlib.suppress(Violation, OSError), contextlib.closing(unpacker):
            unpacker.feed(data)
            if unpacker.complete:
                unpacker.finish()
        for path in Path(top).rglob("*") if os.path.isdir(top) else ():
            assert Path(os.path.realpath(path)).is_relative_to(top)
            assert not path.lstat().st_mode & 0o6000


@target(
    saved(b"/workspace/a", size=4)
    + CONTENT
    + saved(b"/workspace/b", "hardlink", target=b"/workspace/a")
    + saved(b"/workspace", "listing", size=4)
    + CONTENT
    + CLOSE
)
def saving(data):
    """Whatever the guest sends, a snapshot that gets written can be read."""
    file = io.BytesIO()
    recorder = Recorder(Plan.of("0", Policy()), archive.Writer(file, archive.Manifest(PLACES)))
    recorder.begin(Scratch("/workspace"))
    try:
        recorder.feed(data)
    except (Violation, archive.Defect, OSError):
        return
    if recorder.complete:
        recorder.writer.finish()
        assert all(member.name.split("/")[0] == "workdir" for member in unpacked(file.getvalue()))


@target(
    plain.encode(fingerprints.pack({"a/b": (1, 2, 3, 4), "": (1, 2, 3, 4), "c": ("unseen", 13)})),
    plain.encode(fingerprints.pack({"a/../../b": (1, 2, 3, 4)})),
)
def survey(data):
    with contextlib.suppress(Violation):
        for name in filter(None, fingerprints.unpack(plain.decode(data, items=50))):
            assert os.path.normpath(f"/top/{name}") == f"/top/{name}"


def with_sound_headers(data):
    """A header's own checksum would otherwise stop nearly every change at the door."""
    blocks = [data[at : at + 512] for at in range(0, len(data), 512)]
    for index, block in enumerate(blocks):
        if len(block) == 512 and block[257:262] == b"ustar":
            blocks[index] = block[:148] + b"%06o\0 " % tarfile.calc_chksums(block)[0] + block[156:]
    return b"".join(blocks)


@target(
    packed(
        Member("workdir/é", "file", size=3),
        Member("root/etc/a", "deleted"),
        Member("tmp/l", "link", target="a"),
    )[:-1536],
    packed(Member("workdir/up/a", "file"))[:-1536].replace(b"/up/", b"/../"),
)
def snapshot(data):
    data = with_sound_headers(data)
    data += (hashlib.sha256(data).hexdigest() + "\n").encode().ljust(1536, b"\0")
    try:
        members = unpacked(data)
    except archive.Defect:
        return
    assert not [member for member in members if {"", ".", ".."} & set(member.name.split("/"))]
    assert unpacked(packed(*members)) == members


@target(
    archives.tar(
        archives.directory("d"),
        archives.symlink("l", "../d"),
        archives.file("l/f", b"x"),
        archives.file("d/.wh.f", b""),
    )[:3072]
)
def image_layer(data):
    with beside_a_canary() as top, contextlib.suppress(BadImage), Tree(top, budget := Budget()) as tree:
        budget._limit = 1 << 20
        for member, content in TarStream(io.BytesIO(with_sound_headers(data)), budget, "it").members():
            try:
                layers._apply(tree, member, content)
            except OSError as error:
                if error.errno not in layers._ENTRY_ERRORS:
                    raise


@target("python:3.13", "registry.example.com:5000/a/b_c@sha256:" + "0" * 64)
def image_name(data):
    if name := reference._name(text_of(data)):
        assert reference._name(str(name)) == name
        assert not str(name).startswith("-")


@target("*.Example.com.:8443", "[2001:db8::1]:*", "192.0.2.0/24:80", "https://u@example.com/a", "0x7f.1")
def host_rule(data):
    with contextlib.suppress(PolicyError):
        rule = Rule.parse("allow", text_of(data))
        assert Rule.parse("allow", str(rule)) == rule
    try:
        found = addresses.parse_target(text_of(data), 80)
    except ValueError:
        return
    assert addresses.parse_target(str(found)) == found
    assert isinstance(found.host, ipaddress.IPv4Address | ipaddress.IPv6Address) or found.host.isprintable()


class Canned:
    def __init__(self, data):
        self._file = io.BytesIO(data)
        self.end = None

    async def read(self):
        return self._file.read(50)

    async def write(self, data):
        pass


def parse_from(read, data):
    """A canned stream never makes a reader wait."""
    try:
        read(Rewound(Canned(data))).send(None)
    except StopIteration as stop:
        return stop.value
    except (ValueError, EOFError):
        return None
    raise AssertionError("it waited")


def client_hello():
    outgoing = ssl.MemoryBIO()
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(
        ssl.MemoryBIO(), outgoing, server_hostname="a.test"
    )
    with contextlib.suppress(ssl.SSLWantReadError):
        client.do_handshake()
    return outgoing.read()


@target(client_hello(), b"\5\1\0\5\1\0\3\6a.test\0\x50", b"\5\1\0\5\1\0\4" + bytes(17) + b"\1")
def handshake(data):
    name = parse_from(hello.server_name, data)
    assert name is None or len(name) < len(data)
    found = parse_from(socks.read_request, data)
    assert found is None or addresses.parse_target(str(found)) == found


@target("512MiB", " 1_000.5 kb", "1.5h", ".5")
def quantity(data):
    with contextlib.suppress(PolicyError):
        size = values.size("size", text_of(data))
        assert 0 < size == values.size("size", str(size)) <= 2**60
    with contextlib.suppress(PolicyError):
        assert values.seconds("time", text_of(data)) > 0


@target(
    'version = 1\nworkdir = "/w"\nrequire = ["cgroup"]\n'
    '[limits]\nmemory = "1GiB"\ncpus = 0.5\n[env]\nA = "b"\n'
    '[network]\nallow = ["a.test"]\nhosts = {"a.test" = "192.0.2.1"}\n'
    '[[mounts]]\nsource = "."\nmode = "ro"\nexclude = ["*.x"]\n',
    '{"allow_root": true, "syscalls": "strict", '
    '"secrets": [{"name": "PATH", "hosts": ["a.test"]}], "devices": []}',
)
def policy_file(data):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(PolicyError):
        Path(folder, "policy").write_bytes(data)
        hash(Policy.from_file(Path(folder, "policy")))


@target(
    '{"executable": "/bin/python", "implementation": "cpython", "version": "3.9.1", "machine": "x86_64", '
    '"libc": "glibc 2.36", "installed": {"a-b": "1.0rc1"}}'
)
def guests_python(data):
    with contextlib.suppress(InstallError):
        assert all(re.fullmatch(r"--[a-z-]+=[\w.]+", option) for option in Target.parse(data).pip_options())


@target(
    'ARG V=1\nFROM a:${V:-2} AS b\nENV K="v" API_KEY=x\nRUN curl x | sh\nUSER 0\n'
    "FROM b\nONBUILD USER a\nEXPOSE 22\n",
    "services:\n  a: &a\n    image: b\n    privileged: true\n"
    "    volumes: ['./x:/y:ro', {type: bind, source: ./z, target: /z}]\n"
    "    cap_add: [ALL]\n    ports: ['80:80']\n    environment: {A: '${B:-c}'}\n"
    "  b: {<<: *a, extends: a, user: '0'}\n",
    "apiVersion: v1\nkind: List\nitems:\n- kind: Job\n  spec: {template: {spec: {hostPID: true,\n"
    "    volumes: [{name: v, hostPath: {path: /etc}}], containers: [{image: i, volumeMounts: [{name: v}],\n"
    "    securityContext: {runAsUser: 0, seccompProfile: {type: Localhost}, capabilities: {add: [BPF]}},\n"
    "    resources: {limits: {cpu: 1m}}}]}}}\n"
    "---\nkind: LimitRange\nspec: {limits: [{type: Container, max: {memory: 1Gi}}]}\n",
)
def set_up(data):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(UnreadableError):
        Path(folder, "file").write_bytes(data)
        json.dumps(setups.audit([f"{folder}/file"], setups.Options()).to_dict())


for _check, _seeds in (service.SEEDS | builds.SEEDS | routes.SEEDS | e2b.SEEDS).items():
    target(*_seeds)(_check)


@target(
    "services:\n  a:\n    image: b\n    command: sh -c 'x $$y'\n    environment: ['A=${B:-${C-d}}', E]\n"
    "    volumes: ['./x:/y', 'v:/v:ro', {type: bind, source: ., target: /z}]\n    mem_limit: 0.5gb\n"
    "    healthcheck: {test: [CMD, x], interval: 1m3s}\n    extra_hosts: ['h:::1']\n    cpus: 0.5\n"
    "  b: {extends: a, depends_on: [a], networks: {n: {aliases: [c]}}, restart: 'on-failure:2',\n"
    "    configs: [c]}\n"
    "volumes: {v: }\nnetworks: {n: {internal: true}}\nconfigs: {c: {content: x}}\n"
)
def stack(data):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        Path(folder, "compose.yaml").write_bytes(data)
        with contextlib.suppress(ComposeError):
            for each in Compose(folder, backend="process")._core.project.services.values():
                sources = (mount.source for mount in each.mounts if hasattr(mount, "source"))
                assert all(source.is_relative_to(os.path.realpath(folder)) for source in sources)
