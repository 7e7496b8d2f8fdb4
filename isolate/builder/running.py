"""RUN: one command in a new sandbox, and what it changed as a layer."""

from __future__ import annotations

import os
from contextlib import ExitStack

import attrs
from e2b_dockerfile_utils import chomp_heredoc_content, parse_heredoc

from ..errors import BuildError, printable
from ..formats.dockerfile import Instruction
from ..images.draft import Draft
from ..images.originals import Attributes
from ..images.packing import Item, LayerWriter
from ..plan import proxy_settings
from ..plan.as_built import real_path
from ..plan.layout import is_within
from ..policy import Network
from ..policy.network import rules_of
from ..result import Result
from ..session.calls.exchange import Capture
from ..session.calls.results import Streams
from ..session.drivers.steps import Op, offload
from ..session.ops import arguments
from ..session.ops.execute import finish
from ..session.running import RunningSandbox
from ..session.session import Session
from . import accounts, recording
from .mounts import Mounts, StepMount
from .options import Options
from .scope import Scope
from .steps import Files
from .syntax import Flags, mount_options

# These need no ARG, and their values are no part of a step's key.
PROXY_ARGUMENTS = {
    spelling
    for name in ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
    for spelling in (name, name.upper())
}
_SCRIPT = "/.heredoc"
_LONGEST_LINE = 8192
_SHOWN_LINES, _SHOWN_CHARACTERS = 40, 8000


class _Output(Capture):
    """Takes stdout and stderr as one stream, and passes it on by lines."""

    def __init__(self, options: Options) -> None:
        super().__init__(options.policy.limits.output)
        self._options, self._line = options, b""

    def take(self, data: bytes) -> Op[None]:
        self.keep(data)
        if self._options.on_progress:
            *lines, self._line = (self._line + data).split(b"\n")
            if self._line and (len(self._line) > _LONGEST_LINE or not data):
                lines, self._line = [*lines, self._line], b""
            for line in lines:
                # Of a progress bar that redraws itself, only the last state.
                text = line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")
                yield from self._options.say(f"  | {self._options.masked(text)}")


def run(scope: Scope, instruction: Instruction) -> Op[Files]:
    return (yield from _Run(scope, instruction).run())


class _Run:
    def __init__(self, scope: Scope, instruction: Instruction) -> None:
        self._scope, self._instruction, self._options = scope, instruction, scope.steps.options
        self._mounts = Mounts(scope, instruction.place)
        self._workdir = scope.config.absolute(".")
        self._is_offline = scope.expander(instruction.place)(Flags(instruction).one("network")) == "none"

    def run(self) -> Op[Files]:
        scope, instruction = self._scope, self._instruction
        self._argv = self._command()
        inputs: list[object] = [self._argv, instruction.whole_text, scope.variables]
        inputs += scope.config.user, self._workdir
        has_unkeyed_input = bool(PROXY_ARGUMENTS & self._options.args.keys())
        for text in Flags(instruction).all("mount"):
            options = mount_options(text, instruction.place, scope.expander(instruction.place))
            inputs.append((yield from self._mounts.declare(options)))
            has_unkeyed_input |= options["type"] in ("cache", "secret")
        # As in Docker, a change to those redoes nothing. But no other context may be given what came of them.
        inputs.append(self._options.context if has_unkeyed_input else None)
        return (yield from scope.steps.after(scope.files, instruction, inputs, self._make))

    def _command(self) -> list[str]:
        words, documents = self._instruction.words, self._instruction.heredocs
        if self._instruction.is_json:
            return list(words)
        if len(documents) != 1 or not parse_heredoc(words[0]):
            return self._scope.config.in_shell(
                "\n".join([words[0], *(d.content + d.name for d in documents)])
            )
        script = chomp_heredoc_content(documents[0].content) if documents[0].chomp else documents[0].content
        if not script.startswith("#!"):
            return self._scope.config.in_shell(script)
        self._mounts.add_file(_SCRIPT, script.encode(), Attributes(0, 0, 0o755))
        return [_SCRIPT]

    def _make(self, draft: Draft, writer: LayerWriter) -> Op[None]:
        options, mounts = self._options, self._mounts
        user, home = accounts.identity(draft.root, self._scope.config.user)
        workdir = real_path(draft.root, self._workdir)
        lacks_workdir = not os.path.lexists(draft.root + workdir)
        with ExitStack() as held:
            policy = attrs.evolve(
                options.policy,
                as_built=True,
                allow_root=True,
                mounts=(yield from mounts.prepare(draft, held)),
                network=Network() if self._is_offline else options.policy.network,
            )
            to_fill = [mount for mount in mounts.prepared if mount.is_writable]
            if lacks_workdir and not any(is_within(workdir, mount.target) for mount in mounts.prepared):
                to_fill.append(StepMount(workdir, [Item("", "directory")]))
            image = yield from offload(lambda: held.enter_context(draft.shown()))
            session = Session(options.backend, policy, image.digest)
            try:
                running = yield from session.running()
                yield from recording.fill(running, to_fill)
                request = arguments.command(
                    policy, self._argv, self._workdir, self._env(policy.network, home), user
                )
                request["only_env"] = request["ends_children"] = True
                output = _Output(options)
                result = yield from finish(
                    session, request, Streams(None, output, output), arguments.FROM_POLICY, None
                )
                yield from output.take(b"")
                if session.alive:  # what a failed step has downloaded is still worth having
                    yield from self._keep_caches(running)
                if not result.ok:
                    raise self._failure(result)
                changes = recording.RootChanges(running.plan, writer, mounts.secrets, draft.attributes())
                yield from recording.record(running, "/", changes)
            finally:
                yield from session.close()

    def _env(self, network: Network, home: str) -> dict[str, str]:
        """As an engine's, with the way to the proxy and none of a sandbox's other variables."""
        way_out = proxy_settings.environment(rules_of(network)) if network.allow else {}
        way_out.pop("PIP_BREAK_SYSTEM_PACKAGES", None)
        given = {name: value for name, value in self._options.args.items() if name in PROXY_ARGUMENTS}
        return {"HOME": home, **way_out, **given, **self._scope.variables, **self._mounts.env}

    def _keep_caches(self, running: RunningSandbox) -> Op[None]:
        cache, mounts = self._scope.steps.cache, self._mounts
        for mount in {m.cache: m for m in mounts.prepared if m.cache and m.is_writable}.values():
            with cache.begin(work := mounts.turns[mount.cache]) as file, ExitStack() as unused:
                writer = LayerWriter(file)
                changes = recording.Changes(running.plan, writer, mounts.secrets, mount.target)
                yield from recording.record(running, mount.target, changes)
                cache.keep(mount.cache, work, writer.finish(), f"cache mount {mount.target}", unused)

    def _failure(self, result: Result) -> BuildError:
        how = f"exit code {result.exit_code}" if result.reason == "exit" else f"reason {result.reason!r}"
        output = self._options.masked(result.stdout)
        tail = "\n".join(output[-_SHOWN_CHARACTERS:].replace("\r", "").splitlines()[-_SHOWN_LINES:])
        what = f"{self._instruction.place}: `{self._instruction.text[:200]}` failed, with {how}."
        whole, brief = (printable("\n".join(filter(None, (what, text, result.hint)))) for text in (tail, ""))
        error = BuildError(whole, output, result.exit_code)
        error._without_output = brief
        return error
