"""The example application, under real uvicorn workers."""

import contextlib
import os
import socket
import subprocess
import sys

import httpx

from tests.cli.command import ISOLATE
from tests.cli.test_terminal import read_until, terminal  # noqa: F401
from tests.test_examples import EXAMPLES
from tests.waiting import eventually, seconds

from .test_local import cache  # noqa: F401


@contextlib.contextmanager
def application():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "data_chat_app:app", "--workers=2"]
        command += ["--log-level=warning", f"--fd={listener.fileno()}"]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/chats/42"
        # Each request has a connection of its own, which either worker may take.
        http = httpx.Client(headers={"Connection": "close"}, timeout=seconds(60), trust_env=False)
        with http, subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            try:
                yield http, url
            finally:
                process.terminate()


def test_variables_last_across_workers_and_a_restart_and_a_shell_can_attach(terminal):  # noqa: F811
    turns = []
    with application() as (http, url):
        http.put(f"{url}/files/sales.csv", content="amount\n120\n80\n").raise_for_status()
        http.post(url, content="import pandas as pd; df = pd.read_csv('sales.csv'); n = 0").raise_for_status()

        def both_have_answered():
            turns.append(http.post(url, content="n += 1; n").json())
            return len({turn["worker"] for turn in turns}) == 2

        assert eventually(both_have_answered, 60)
    assert [turn["text"] for turn in turns] == [str(number + 1) for number in range(len(turns))]

    with application() as (http, url):
        turn = http.post(url, content="df.sum().to_csv('total.csv', header=False); n").json()
        assert (turn["text"], turn["files"]) == (str(len(turns)), ["total.csv"])
        assert http.get(f"{url}/files/total.csv").text == "amount,200\n"

    ours, theirs = terminal
    command = ["setsid", "--ctty", *ISOLATE, "attach", "chat-42"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            read_until(ours, b"$ ")
            os.write(ours, b"cat total.csv; exit\r")
            read_until(ours, b"amount,200")
            assert process.wait(seconds(30)) == 0
        finally:
            process.kill()
