"""What an adapter adds to a command, which is to be at most 1 ms."""

import asyncio
import functools
import statistics

from isolate import AsyncSandbox, Sandbox

from .measure import Row, benchmark, in_turns

COUNT = 500


def row(name, adapted, direct):
    ours, theirs = in_turns(adapted, direct, count=COUNT, turns=COUNT)
    alone = statistics.median(theirs)
    return Row(f"`{name}`: a command", ours, "the same sandbox, directly", theirs, (alone + 1) / alone)


@benchmark
def adapters():
    # Here, so that the other benchmarks run without the frameworks in their memory.
    from isolate.integrations.deepagents import IsolateBackend
    from isolate.integrations.inspect_ai import IsolateSandboxEnvironment
    from isolate.integrations.openai_agents import IsolateSandboxClient
    from isolate.integrations.pydantic_ai import IsolateWorkspace

    with Sandbox("process") as sandbox:
        backend = IsolateBackend(sandbox)
        yield row("deepagents", lambda: backend.execute("true"), lambda: sandbox.shell("true"))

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
