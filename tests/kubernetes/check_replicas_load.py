"""Three replicas serve 300 named sandboxes to 30 clients, while one is drained and another killed.

Each command first tells a listener of the test's its own number, so a run is counted even if its sandbox is
lost straight after. ISOLATE_TEST_SCALE=0.1 runs a tenth.
"""

import collections
import concurrent.futures
import contextlib
import itertools
import os
import random
import signal
import socketserver
import threading
import time

import pytest

from isolate import BackendUnavailableError, SandboxClosedError, SandboxError, SandboxNotFoundError
from tests.kubernetes.replicas import stateful_set
from tests.waiting import eventually

SCALE = float(os.environ.get("ISOLATE_TEST_SCALE", "1"))
SANDBOXES, CLIENTS = round(300 * SCALE), round(30 * SCALE)
DRAINED, KILLED = 1, 2
CONFIG = """
ceilings = {{sandboxes = {most}}}
policies.default = {{backend = "process", network = {{allow = ["127.0.0.1:{port}"]}}}}
"""
COMMAND = (
    "exec 3<>/dev/tcp/127.0.0.1/{port} && echo {number} >&3 && read -r _ <&3 && echo {number} >> ran"
    " && cat mine"
)


@contextlib.contextmanager
def counting_runs():
    class Count(socketserver.StreamRequestHandler):
        def handle(self):
            if (line := self.rfile.readline()).endswith(b"\n"):
                runs.append(int(line))
                with contextlib.suppress(OSError):
                    self.wfile.write(b"\n")

    runs = []
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Count) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_address[1], runs
        finally:
            server.shutdown()


class Work:
    def __init__(self, pods, port):
        self.pods, self.port, self.numbers = pods, port, itertools.count()
        self.ids, self.lost, self.finished = {}, set(), collections.defaultdict(list)
        self.failures, self.is_over = [], threading.Event()

    def make(self, client, name):
        sandbox = client.sandbox(name)
        sandbox.files.write_text("mine", name)
        self.ids[name] = sandbox.id

    def use(self, client, name):
        number = next(self.numbers)
        try:
            command = COMMAND.format(port=self.port, number=number)
            result = client.get(name).exec(["bash", "-c", command], timeout=300)
        except (SandboxNotFoundError, SandboxClosedError) as error:
            if "it was lost" in str(error):
                return self.lost.add(name)
            return self.failures.append((name, "cut by the drain", str(error)))
        except BackendUnavailableError as error:
            return self.failures.append((name, "could not connect", str(error)))
        except SandboxError as error:
            kind = "may have run" if "may have run" in str(error) else "refused"
            return self.failures.append((name, kind, str(error)))
        assert result.stdout == name, result
        return self.finished[name].append(number)

    def keep_using(self, names):
        """Each call goes to a replica by chance, as behind a Service that is slow to drop a pod."""
        with contextlib.ExitStack() as stack:
            clients = [stack.enter_context(self.pods.client(ordinal)) for ordinal in range(3)]
            for name in names:
                self.make(random.choice(clients), name)
            for name in itertools.cycle(names):
                if self.is_over.is_set():
                    return
                self.use(random.choice(clients), name)
                time.sleep(0.05)


@pytest.mark.timeout(1800)
def test_one_replica_is_drained_and_another_killed(cluster, tmp_path, capsys):
    names = [f"chat-{number}" for number in range(SANDBOXES)]
    with (
        counting_runs() as (port, runs),
        stateful_set(cluster, tmp_path, CONFIG.format(port=port, most=SANDBOXES)) as pods,
        concurrent.futures.ThreadPoolExecutor(CLIENTS) as threads,
    ):
        work = Work(pods, port)
        clients = [threads.submit(work.keep_using, names[first::CLIENTS]) for first in range(CLIENTS)]

        def until(condition):
            assert eventually(lambda: condition() or any(client.done() for client in clients), 600)
            for client in clients:
                if client.done():
                    client.result()

        try:
            until(lambda: len(work.finished) == SANDBOXES)
            held = {name: pods.holder_of(id) for name, id in work.ids.items()}
            of = {ordinal: {name for name in names if held[name] == ordinal} for ordinal in range(3)}
            assert not work.failures
            draining = threading.Thread(target=lambda: (pods.drain(DRAINED), pods.add_pod(DRAINED)))
            draining.start()
            pods.stop(KILLED, signal.SIGKILL)
            pods.start(KILLED)
            draining.join()
            counts = {name: len(work.finished[name]) for name in names}
            until(lambda: all(name in work.lost or len(work.finished[name]) > counts[name] for name in names))
        finally:
            work.is_over.set()
        for client in clients:
            client.result()

        assert min(map(len, of.values())) > SANDBOXES / 6
        assert len(runs) == len(set(runs))
        assert set(runs) >= {number for numbers in work.finished.values() for number in numbers}
        assert work.lost == of[KILLED]
        assert not [
            failure
            for failure in work.failures
            if failure[1] == "cut by the drain" and held[failure[0]] != DRAINED
        ]
        with pods.client(0) as client:
            for name in set(names) - work.lost:
                sandbox = client.get(name)
                assert sandbox.id == work.ids[name]
                assert set(map(int, sandbox.files.read_text("ran").split())) >= set(work.finished[name])
            for name in work.lost:
                assert client.sandbox(name).id != work.ids[name]
            assert sorted(each.name for each in client.list()) == sorted(names)
        assert len(pods.leases()) == SANDBOXES
        assert not any("Traceback" in server.log() for server in pods.servers)
    with capsys.disabled():
        print(
            f"\n{len(runs)} commands ran, each once. {len(of[DRAINED])} drained sandboxes kept their files."
        )
        print(f"{len(work.lost)} were lost, and said so. Other errors:")
        print(dict(collections.Counter(kind for _, kind, _ in work.failures)))
