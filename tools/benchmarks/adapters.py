"""What an adapter adds to a command, which is to be at most 1 ms."""

import asyncio
import functools
import statistics

from isolate import AsyncSandbox, Sandbox

from . import peers
from .measure import Row, benchmark, in_turns

COUNT = 300


def row(name, adapted, direct):
    ours, theirs = in_turns(adapted, direct, count=COUNT, turns=COUNT)
    alone = statistics.median(theirs)
    return Row(f"`{name}`: a command", ours, "the same sandbox, directly", theirs, (alone + 1) / alone)


@benchmark
def adapters():
    # Here, so that the other benchmarks run without the frameworks in their memory.
    from isolate.integrations.deepagents import IsolateBackend
    from isolate.integrations.inspect_ai import IsolateSandboxEnvironment
    from isolate.integrations.mcp import create_server
    from isolate.integrations.openai_agents import IsolateSandboxClient
    from isolate.integrations.pydantic_ai import IsolateWorkspace
    from isolate.integrations.smolagents import IsolateExecutor

    with Sandbox("process") as sandbox:
        backend = IsolateBackend(sandbox)
        yield row("deepagents", lambda: backend.execute("true"), lambda: sandbox.shell("true"))

    with IsolateExecutor("process") as executor:
        executor.send_tools({})
        # Its commands are Python.
        yield row("smolagents", lambda: executor(peers.CODE), lambda: executor.sandbox.run(peers.CODE))

    with asyncio.Runner() as runner:

        def async_row(name, adapted, sandbox):
            try:
                return row(name, lambda: runner.run(adapted()), lambda: runner.run(sandbox.exec(["true"])))
            finally:
                runner.run(sandbox.close())

        environment = IsolateSandboxEnvironment(AsyncSandbox("process"))
        yield async_row("inspect_ai", lambda: environment.exec(["true"]), environment.sandbox)

        workspace = IsolateWorkspace("process")
        yield async_row("pydantic_ai", lambda: workspace.run(["true"]), workspace.sandbox)

        for method in ("exec", "pty_exec_start"):
            # Without the SDK's own wrapper, which records events whatever the client.
            session = runner.run(IsolateSandboxClient("process").create())._inner
            command = functools.partial(getattr(session, method), "true", shell=False)
            yield async_row(f"openai_agents {method}", command, session.sandbox)

        # From the server's dispatch on. The transport is the SDK's, and costs the same whatever the tool.
        server = create_server("process")
        sandbox = server._tool_manager.get_tool("run_command").fn.__self__.sandbox

        def tool_call():
            assert not runner.run(server.call_tool("run_command", {"command": "true"})).is_error

        try:
            yield row("mcp", tool_call, lambda: runner.run(sandbox.shell("true")))
        finally:
            runner.run(sandbox.close())
