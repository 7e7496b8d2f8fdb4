"""What the proxy costs. The peer is the same client on the host, going straight to the same server."""

import contextlib
import statistics
import subprocess
import sys

from isolate import Network, Sandbox

from .measure import Row, benchmark

DOWNLOAD_MIB = 256
MOST_ADDED_MS = 2

# In a process of its own, since a thread would share the caller's interpreter lock with the proxy.
SERVER = """
import http.server, threading
block, crowd = bytes(1 << 20), threading.Barrier(200)
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    def do_GET(self):
        if self.path == "/crowd":
            crowd.wait(60)
        count = int(self.path[1:]) if self.path[1:].isdigit() else 0
        self.send_response(200)
        self.send_header("Content-Length", count << 20)
        self.end_headers()
        for _ in range(count):
            self.wfile.write(block)
    def log_message(self, *arguments): pass
class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 512
server = Server(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""


@contextlib.contextmanager
def served():
    """Yield the server's port, and a sandbox that may reach it by its address and as `server.test`."""
    with subprocess.Popen([sys.executable, "-c", SERVER], stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline())
            network = Network([f"127.0.0.1:{port}", f"server.test:{port}"], {"server.test": "127.0.0.1"})
            with Sandbox("process", network=network) as sandbox:
                yield port, sandbox
        finally:
            server.kill()


def timed_curl(url, options, count):
    return ["curl", "-sSf", "-w", "%{time_total}\n", *options, *["-o", "/dev/null", url] * count]


def milliseconds(*runs):
    return [[float(time) * 1000 for time in times] for times in runs]


@contextlib.contextmanager
def curls():
    """Yield a function that runs curl inside and outside by turns, and returns the times that it reports."""
    with served() as (port, sandbox):

        def compare(path, *options, count=1, turns=5):
            argv = timed_curl(f"http://127.0.0.1:{port}/{path}", options, count)
            inside, outside = [], []
            for _ in range(turns):
                inside += sandbox.exec(argv).check().stdout.split()
                outside += subprocess.check_output([*argv, "--noproxy", "*"]).split()
            return milliseconds(inside, outside)

        yield compare


@benchmark
def network_download():
    with curls() as compare:
        for how, options in (("HTTP", []), ("a tunnel", ["--proxytunnel"])):
            ours, direct = compare(DOWNLOAD_MIB, *options, turns=9)
            yield Row(f"`process`: {DOWNLOAD_MIB} MiB through the proxy, by {how}", ours, "direct", direct, 4)


@benchmark
def network_request():
    with curls() as compare:
        for how, options in (("kept alive", []), ("on a new connection", ["-H", "Connection: close"])):
            ours, direct = compare(0, *options, count=200)
            at_most = 1 + MOST_ADDED_MS / statistics.median(direct)
            yield Row(f"`process`: a request through the proxy, {how}", ours, "direct", direct, at_most)


@benchmark
def network_crowd():
    """The server answers none until all 200 are open."""
    with curls() as compare:
        options = ["--parallel", "--parallel-immediate", "--parallel-max", "200", "--no-progress-meter"]
        ours, direct = compare("crowd", *options, count=200)
        yield Row("`process`: each of 200 connections at once", ours, "direct", direct)


@benchmark
def network_plain_tcp():
    """The peer is the same client inside, with a tunnel through the proxy."""
    cases = (
        (f"{DOWNLOAD_MIB} MiB", DOWNLOAD_MIB, [], 1),
        ("a request on a new connection", 0, ["-H", "Connection: close"], 100),
    )
    with served() as (port, sandbox):
        for what, path, options, count in cases:
            plain, tunnel = [], []
            for _ in range(9):
                for times, way in (plain, ["--noproxy", "*"]), (tunnel, ["--proxytunnel"]):
                    argv = timed_curl(f"http://server.test:{port}/{path}", [*options, *way], count)
                    times.extend(sandbox.exec(argv).check().stdout.split())
            plain, tunnel = milliseconds(plain, tunnel)
            yield Row(f"`process`: {what} by plain TCP", plain, "a tunnel", tunnel, 1)
