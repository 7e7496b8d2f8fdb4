"""Runs in the sandboxed ipykernel as it starts: `pip install` goes to the host, and Altair gives its charts'
specifications in place of a script."""

from __future__ import annotations

from typing import Any

import zmq
from ipykernel import zmqshell


def main(shell: Any, address: str, pip_source: str) -> None:
    pip: dict[str, Any] = {}
    exec(compile(pip_source, "<pip install>", "exec"), pip)
    usual = vars(zmqshell)["system"]

    def ask(requirements: list[str]) -> Any:
        bridge: zmq.Socket[bytes]
        with zmq.Context.instance().socket(zmq.REQ) as bridge:
            bridge.connect(address)
            bridge.send_json(requirements)
            return bridge.recv_json()

    def system(command: str) -> Any:
        try:
            return 0 if pip["intercept"](command, ask, usual) else usual(command)
        except pip["InstallError"] as error:
            raise error.with_traceback(None) from None

    vars(zmqshell)["system"] = system
    for version in (4, 5, 6):
        shell.display_formatter.mimebundle_formatter.for_type_by_name(
            f"altair.vegalite.v{version}.api",
            "TopLevelMixin",
            lambda chart, kind=f"application/vnd.vegalite.v{version}+json": {kind: chart.to_dict()},
        )
