import asyncio
import socket

import pytest

from isolate import AsyncSandbox, PolicyError, SandboxClosedError
from tests.waiting import seconds

# It answers only at the end of its input, so it needs a half-close.
_COUNTER = """
import socket, threading
def count(peer):
    with peer:
        peer.sendall(b"%d" % len(peer.makefile("rb").read()))
def serve(server):
    while True:
        threading.Thread(target=count, args=(server.accept()[0],)).start()
server = socket.create_server((address, 9000), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
threading.Thread(target=serve, args=(server,)).start()
"""


def dial(forward):
    return socket.create_connection((forward.host, forward.port), seconds(20))


def count(forward, size):
    with dial(forward) as client:
        client.sendall(bytes(size))
        client.shutdown(socket.SHUT_WR)
        return int(client.recv(20))


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_forward_works_once_the_server_listens_and_closing_cuts_it(make, address):
    sb = make()
    with sb.forward(9000) as forward:
        with pytest.raises(ConnectionResetError), dial(forward) as early:  # `connect` may see it already
            early.recv(1)
        sb.run(_COUNTER, variables={"address": address}).check()
        waiting = dial(forward)
        assert count(forward, 5 << 20) == 5 << 20
        assert [count(forward, 1) for _ in range(300)] == [1] * 300  # more than it takes at once
    with waiting, pytest.raises(ConnectionResetError):
        waiting.recv(1)


def test_async_and_a_chosen_port(backend):
    async def main():
        async with AsyncSandbox(backend) as sb:
            await sb.run(_COUNTER, variables={"address": "0.0.0.0"})
            async with await sb.forward(9000) as first:
                with pytest.raises(PolicyError, match="in use"):
                    await sb.forward(9000, host_port=first.port)
            second = await sb.forward(9000, host_port=first.port)
            assert second.url == f"http://127.0.0.1:{first.port}"
            assert await asyncio.to_thread(count, second, 3) == 3
        with pytest.raises(SandboxClosedError):
            await sb.forward(9000)

    asyncio.run(main())


@pytest.mark.parametrize("port", [0, 65536, "80", True])
def test_a_bad_port(sb, port):
    with pytest.raises(PolicyError, match="from 1 to 65535"):
        sb.forward(port)
