"""Walking a Dockerfile. Only the stages that the target needs are built."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import attrs

from ..errors import BuildError, PolicyError, suggest
from ..formats.dockerfile import Dockerfile, Instruction, parse, parse_trigger
from ..formats.place import Place, UnreadableError, one_line
from ..images import Image, manifests, originals, tag
from ..images.image import Defect
from ..images.reference import name_or_id
from ..images.resolution import resolve_whole
from ..images.store import Store
from ..session.drivers.steps import Op, offload
from ..session.files.transfer import OUT_OF_ROOM
from . import copying, running, syntax
from .config import Config, check_size
from .options import Options, canonical, ignored_in
from .scope import Scope
from .sources import Source
from .steps import Files, Steps
from .variables import Expander


def build_image(arguments: Mapping[str, Any]) -> Op[str]:
    store, cleanup = Store(), ExitStack()
    try:
        options = yield from offload(lambda: Options.of(arguments))
        dockerfile = parse(options.text, options.name)
        syntax.check(dockerfile)
        with _told_at(Place(options.name)):
            digest = yield from _Build(dockerfile, Steps(options, cleanup)).image(store)
        for name in options.tags:
            yield from offload(functools.partial(tag, digest, name))
        yield from options.say(" ".join(["Built", digest, *options.tags]))
        return digest
    except UnreadableError as error:
        raise BuildError(str(error)) from None
    finally:
        yield from offload(cleanup.close)


@contextlib.contextmanager
def _told_at(place: Place, name: str = "The build") -> Iterator[None]:
    try:
        yield
    except (Defect, PolicyError) as error:
        raise BuildError(one_line(f"{place}: {name} failed: {error}".strip())) from None
    except OSError as error:
        remedy = "If a disk is full, run `isolate images prune`, or raise limits.disk. " * (
            error.errno in OUT_OF_ROOM
        )
        raise BuildError(one_line(f"{place}: {name} failed: {error}. {remedy}".strip())) from error


class _Build:
    def __init__(self, dockerfile: Dockerfile, steps: Steps) -> None:
        self._dockerfile, self._steps, self._options = dockerfile, steps, steps.options
        self._built: dict[int, Scope] = {}
        self._images: dict[str | Path, Image] = {}
        self._target = self._find_target()
        self._global_args = _platform_args() | {
            "TARGETSTAGE": dockerfile.stages[self._target].name or "default"
        }
        for instruction in dockerfile.arguments:
            self._declare(self._global_args, instruction, self._global_expander(instruction.place))

    def image(self, store: Store) -> Op[str]:
        steps = self._steps
        scope = yield from self._stage(self._target)
        scope.config.add("Labels", dict(self._options.labels))
        manifest = manifests.of_build(scope.config.document(scope.files.identity[1:]))
        if not store.open(manifest.digest, steps.cleanup):
            yield from steps.wait_for_same_build()
        if not store.open(manifest.digest, steps.cleanup):
            draft = yield from steps.draft_of(scope.files)
            image = yield from offload(lambda: draft.publish(manifest, steps.cleanup))
            # Which ids a tree has on the host depends on its USER.
            if not scope.config.user:
                yield from offload(lambda: draft.hand_over_owned(image))
        return manifest.digest

    def _find_target(self) -> int:
        stages, target = self._dockerfile.stages, self._options.target
        if not target:
            return len(stages) - 1
        if (index := self._stage_named(target, len(stages))) is None:
            names = [stage.name for stage in stages if stage.name]
            choices = suggest(target, names) if names else "No stage has a name."
            raise UnreadableError(self._options.name, f"There is no stage {target!r}. {choices}")
        return index

    def _stage_named(self, name: str, before: int) -> int | None:
        earlier = reversed(range(before))
        return next((index for index in earlier if self._dockerfile.stages[index].name == name.lower()), None)

    def _global_expander(self, place: Place) -> Expander:
        return Expander(self._global_args, self._dockerfile.escape, place)

    def _stage(self, index: int) -> Op[Scope]:
        if index in self._built:
            return self._built[index]
        stage = self._dockerfile.stages[index]
        for instruction in stage.instructions:
            if not instruction.is_trigger:
                syntax.check_supported(instruction)
        with _told_at(stage.start.place, "FROM"):
            scope = yield from self._begin(index)
        triggers = [
            parse_trigger(text, stage.start.place) for text in scope.config.settings.pop("OnBuild", ())
        ]
        instructions = [stage.start, *triggers, *stage.instructions]
        label = f"{stage.name or f'stage {index}'} " * (len(self._dockerfile.stages) > 1)
        for count, instruction in enumerate(instructions, 1):
            text = "ONBUILD " * instruction.is_trigger + instruction.text
            title = f"[{label}{count}/{len(instructions)}] {text}"
            with _told_at(instruction.place, instruction.name):
                yield from self._take(scope, instruction, title[:300])
        self._built[index] = scope
        return scope

    def _begin(self, index: int) -> Op[Scope]:
        start = self._dockerfile.stages[index].start
        expand = self._global_expander(start.place)
        syntax.check_supported(start, expand)
        if not (name := expand(start.words[0])):
            raise UnreadableError(
                start.place, "FROM names no image. Give its ARG a value, before the first FROM."
            )
        origin = yield from self._named(name, start.place, index)
        document, args = None, {}
        if isinstance(origin, Scope):
            files, document, args = origin.files, origin.config.document([]), dict(origin.args)
        elif isinstance(origin, Source):
            files = yield from copying.directory_as_files(self._steps, start, origin)
        else:
            files, document = origin, originals.config(str(origin.base.root)) if origin.base else None
        find = functools.partial(self._origin, index)
        return Scope(self._steps, files, Config(document, start.place), args, self._dockerfile.escape, find)

    def _take(self, scope: Scope, instruction: Instruction, title: str) -> Op[None]:
        name, place = instruction.name, instruction.place
        if name != "FROM" and not instruction.is_trigger:
            syntax.check_instruction(instruction)  # a base image's triggers are new here
            expand = scope.expander(place)
            syntax.check_supported(instruction, expand)
            # The stages that it reads are built first, so that their progress comes before its title.
            flags = syntax.Flags(instruction)
            mounts = (syntax.mount_options(text, place, expand) for text in flags.all("mount"))
            for origin in filter(None, (expand(flags.one("from")), *(mount.get("from") for mount in mounts))):
                yield from scope.origin(origin, place)
        yield from self._options.say(title)
        if instruction.is_trigger:
            scope.config.settings.setdefault("OnBuild", []).append(instruction.whole_text)
        elif name == "ARG":
            self._declare(scope.args, instruction, scope.expander(place))
        elif name == "RUN":
            scope.files = yield from running.run(scope, instruction)
        elif name in ("COPY", "ADD"):
            scope.files = yield from copying.copy(scope, instruction)
        elif name != "FROM":
            scope.config.take(instruction, scope.expander(place))
            if name == "WORKDIR":
                scope.files = yield from copying.make_workdir(scope, instruction)

    def _declare(self, args: dict[str, str], instruction: Instruction, expand: Expander) -> None:
        for word in instruction.words:
            name, has_default, default = word.partition("=")
            if not name:
                raise UnreadableError(instruction.place, "Write `ARG NAME` or `ARG NAME=DEFAULT`.")
            if name in self._options.args:
                args[name] = self._options.args[name]
            elif has_default:
                args[name] = attrs.evolve(expand, values={**args, **expand.values})(default)
            elif name in self._global_args:
                args[name] = self._global_args[name]
            check_size(args, instruction.place)

    def _origin(self, index: int, name: str, place: Place) -> Op[Files | Source]:
        """What a `from` means in the stage `index`."""
        if not name:
            return Source(self._options.context, ignored=self._options.ignored)
        is_number = name.isdecimal() and len(name) < 10
        if is_number and int(name) < index:
            return (yield from self._stage(int(name))).files
        names = [stage.name for stage in self._dockerfile.stages]
        is_later = name.lower() in names and name.lower() not in names[:index]
        if (is_number or is_later) and canonical(name) not in self._options.contexts:
            raise UnreadableError(place, f"The stage {name!r} has to come before the one that reads it.")
        origin = yield from self._named(name, place, index)
        return origin.files if isinstance(origin, Scope) else origin

    def _named(self, name: str, place: Place, before: int) -> Op[Scope | Files | Source]:
        reference = self._options.contexts.get(canonical(name))
        if isinstance(reference, os.PathLike) and os.path.isdir(root := os.path.realpath(reference)):
            return Source(root, ignored=ignored_in(root))
        if reference is None:
            if (index := self._stage_named(name, before)) is not None:
                return (yield from self._stage(index))
            if name == "scratch":
                return Files(None)
            # Never a path: the Dockerfile would get to read the host's files.
            if not (parsed := name_or_id(name)):
                raise UnreadableError(
                    place,
                    f"{name[:200]!r} is neither an earlier stage nor an image's name. "
                    "To use a local image, name it first: isolate images tag PATH NAME",
                )
            reference = str(parsed)
        if reference not in self._images:
            self._images[reference] = yield from offload(
                lambda: resolve_whole(reference, self._steps.cleanup)
            )
        return Files(self._images[reference])


def _platform_args() -> dict[str, str]:
    architecture = manifests.architecture()
    values = {"PLATFORM": f"linux/{architecture}", "OS": "linux", "ARCH": architecture, "VARIANT": ""}
    return {side + name: value for side in ("BUILD", "TARGET") for name, value in values.items()}
