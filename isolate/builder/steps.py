"""Steps that change files: found in the cache, or else done once, by whichever build gets there first."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from contextlib import ExitStack

import attrs

from ..formats.dockerfile import Instruction
from ..images import Image, originals
from ..images.budget import Budget
from ..images.build_cache import BuildCache, CachedLayer
from ..images.draft import Draft
from ..images.packing import LayerWriter
from ..session.drivers.steps import Notifier, Op, Wait, deadline_in, offload
from .options import Options
from .sources import Source

_POLL_SECONDS = 0.02
_EMPTY_LAYER = f"sha256:{hashlib.sha256(bytes(1024)).hexdigest()}"

# Writes a step's layer, given the tree that it goes on.
Make = Callable[[Draft, LayerWriter], Op[None]]


@attrs.frozen
class Files:
    """The files of a stage at one moment. No tree need exist for them."""

    base: Image | None
    layers: tuple[CachedLayer, ...] = ()

    @property
    def identity(self) -> list[str]:
        return [self.base.digest if self.base else "", *(layer.digest for layer in self.layers)]


class Steps:
    """One build's use of the cache, and its drafts. A build that is cached whole makes none."""

    def __init__(self, options: Options, cleanup: ExitStack) -> None:
        self.options, self.cleanup = options, cleanup
        self.cache = BuildCache()
        self.budget = Budget()  # for all its new layers, since one step can copy or unpack many times over
        self._drafts: list[tuple[Image | None, Draft]] = []
        self._has_turn = False
        # What a step wrote behind a weaker wall, or from other hosts, is not for this build to trust.
        network = options.policy.network
        self._confinement = [options.backend.name, sorted(network.allow), dict(network.hosts)]

    def key(self, *parts: object) -> str:
        """For the cache, which all builds share."""
        return hashlib.sha256(json.dumps([self._confinement, parts], sort_keys=True).encode()).hexdigest()

    def after(self, files: Files, instruction: Instruction, inputs: object, make: Make) -> Op[Files]:
        """`inputs` is all that decides the step's layer, besides the files that it starts from."""
        key = self.key(files.identity, instruction.name, inputs)
        layer = self._find(key)
        if not layer:
            yield from self.wait_for_same_build()
            with ExitStack() as turn:
                work = yield from self.take_turn(key, turn)
                if not (layer := self._find(key)):
                    draft = yield from self.draft_of(files)
                    with self.cache.begin(work) as file:
                        writer = LayerWriter(file, self.budget)
                        yield from make(draft, writer)
                        digest = writer.finish()
                    layer = self.cache.keep(key, work, digest, instruction.text[:200], self.cleanup)
                    files = _with(files, layer)
                    yield from self.draft_of(files)  # so that a bad layer is told of at its own step
                    return files
        yield from self.options.say("  cached")
        return _with(files, layer)

    def wait_for_same_build(self) -> Op[None]:
        """Two that took turns at the steps would each have to copy the base."""
        if not self._has_turn:
            options = self.options
            key = self.key(options.context, options.text, options.args, options.target)
            yield from self.take_turn(key, self.cleanup)
            self._has_turn = True

    def take_turn(self, key: str, held: ExitStack) -> Op[str]:
        """Returns an empty directory. It polls, since a wait for a file lock cannot be cancelled."""
        has_said = False
        while True:
            with ExitStack() as attempt:
                if work := attempt.enter_context(self.cache.working_on(key, wait=False)):
                    held.push(attempt.pop_all())
                    return work
            if not has_said:
                yield from self.options.say("  waiting for another build")
                has_said = True
            yield Wait(Notifier(), lambda: False, deadline_in(_POLL_SECONDS))

    def draft_of(self, files: Files, sparing: Draft | None = None) -> Op[Draft]:
        """It takes over a draft that is on the way to `files`, so it holds only until the next call."""
        usable = (
            draft
            for base, draft in self._drafts
            if base == files.base
            and draft.layers == files.layers[: len(draft.layers)]
            and (draft is not sparing or draft.layers == files.layers)
        )
        draft = max(usable, key=lambda draft: len(draft.layers), default=None)

        def catch_up() -> Draft:
            self.cache.sweep()
            found = draft or Draft(files.base, self.cleanup)
            self._drafts += [(files.base, found)] * (draft is None)
            for layer in files.layers[len(found.layers) :]:
                found.apply(layer)
            return found

        return draft if draft and draft.layers == files.layers else (yield from offload(catch_up))

    def source_of(self, origin: Files | Source, sparing: Draft) -> Op[Source]:
        """Read it before asking for another."""
        if isinstance(origin, Source):
            return origin
        if origin.base and not origin.layers:
            root = str(origin.base.root.resolve())
            return Source(root, (yield from offload(lambda: originals.attributes(root))))
        draft = yield from self.draft_of(origin, sparing)
        return Source(draft.root, (yield from offload(draft.attributes)))

    def _find(self, key: str) -> CachedLayer | None:
        return self.cache.find(key, self.cleanup) if self.options.cache else None


def _with(files: Files, layer: CachedLayer) -> Files:
    return files if layer.digest == _EMPTY_LAYER else Files(files.base, (*files.layers, layer))
