"""What does not depend on the backend is tested on `process` alone, with a made-up internet."""

import ipaddress
import os
import socket

import pytest

from isolate.network import dial
from tests.backends import require


@pytest.fixture(scope="session")
def backend():
    return require("process")


@pytest.fixture
def index(index, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("ISOLATE_CACHE", str(tmp_path_factory.mktemp("cache")))
    return index


class Internet:
    """Stands in for the resolver and the dialer, so that only the test's own servers are reached."""

    def __init__(self):
        self.names, self.places = {}, {}
        self.asked, self.dialled = [], []
        self._connect = dial.connect

    def look_up(self, name):
        """Each look-up takes the name's next answer, and the last one stays."""
        self.asked.append(name)
        if name not in self.names:
            raise socket.gaierror
        answers = self.names[name]
        return list(map(ipaddress.ip_address, answers.pop(0) if len(answers) > 1 else answers[0]))

    async def connect(self, address, port):
        self.dialled.append((str(address), port))
        if (str(address), port) in self.places:
            port = self.places[str(address), port].port
        elif str(address) != "127.0.0.1" or port < 1024:
            raise ConnectionRefusedError(111, "Connection refused")
        return await self._connect(ipaddress.ip_address("127.0.0.1"), port)

    def host(self, server, port, address="93.184.216.34"):
        """Make `server` the one at its name and `port`."""
        self.names[server.name] = [[address]]
        self.places[address, port] = server
        return server


@pytest.fixture(autouse=True)
def internet(monkeypatch):
    internet = Internet()
    monkeypatch.setattr(dial, "look_up", internet.look_up)
    monkeypatch.setattr(dial, "connect", internet.connect)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return internet
