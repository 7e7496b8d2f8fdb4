"""A real `isolate serve`, on a loopback port of its own."""

import contextlib
import os
import signal
import subprocess
import sys

from tests.host import CHECKOUT

TOKEN = "e2b_" + "5a" * 24


class Server:
    def __init__(self, directory, config="", env=None, flags=(), token=TOKEN):
        self.directory, self.token, self.flags = directory, token, list(flags)
        self.state = directory / "state"
        self.config = directory / "server.toml"
        self.config.write_text(f"version = 1\n{config}")
        self.env = {**os.environ, "ISOLATE_TOKEN": token, **(env or {})}
        self.port = 0
        self.process = None

    def start(self):
        """On the same port as before, if it has run before."""
        command = [sys.executable, "-m", "isolate", "serve", "--port", str(self.port), *self.flags]
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [*command, "--config", self.config, "--state", self.state],
                env=self.env,
                cwd=CHECKOUT,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.said = ""
        while not (line := self.process.stdout.readline()).startswith("Serving on "):
            assert line, self.log()
            self.said += line
        self.url = line.split()[-1]
        self.port = int(self.url.rpartition(":")[2])

    def stop(self, number=signal.SIGTERM):
        """Its exit code."""
        with self.process as process:
            process.send_signal(number)
        return process.returncode

    def log(self):
        return (self.directory / "log").read_text()


@contextlib.contextmanager
def serving(directory, config="", **options):
    server = Server(directory, config, **options)
    try:
        server.start()
        yield server
    finally:
        if server.process:
            server.stop()
