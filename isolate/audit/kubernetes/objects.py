"""The objects in some manifests, and the pods that they describe."""

from __future__ import annotations

import re
from collections.abc import Iterator

import attrs

from ...formats.compose.nodes import Node, Scope, parse
from ...formats.place import Notes, Place, UnreadableError
from . import values

_CONTROLLERS = ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "ReplicationController", "Job")
# The way to each kind's pod template.
_TEMPLATES = {
    "Pod": (),
    "PodTemplate": ("template",),
    "CronJob": ("spec", "jobTemplate", "spec", "template"),
    **dict.fromkeys(_CONTROLLERS, ("spec", "template")),
}
# An action where YAML expects a key or a whole value, or one that only Helm has.
_ACTION = re.compile(
    r"^[ \t]*(?:- +|[\w./-]+: +)?\{\{|\{\{-? *(?:\.Values|\.Release|include)\b", re.MULTILINE
)


@attrs.frozen
class Object:
    kind: str
    node: Node

    @property
    def name(self) -> str:
        return values.text(self.node["metadata"]["name"] or self.node["metadata"]["generateName"])

    @property
    def namespace(self) -> str:
        return values.text(self.node["metadata"]["namespace"])

    def __str__(self) -> str:
        return f"{self.kind} {'/'.join(filter(None, (self.namespace, self.name)))}".rstrip()

    def pods(self) -> Iterator[tuple[Node, Node]]:
        """The metadata and the spec of each."""
        group = values.text(self.node["apiVersion"]).rpartition("/")[0]
        if self.kind not in _TEMPLATES or "." in group:
            yield from _pods_anywhere(self.node)
            return
        template = self.node
        for key in _TEMPLATES[self.kind]:
            template = template[key]
        if not template["spec"]["containers"].sequence():
            path = ".".join((*_TEMPLATES[self.kind], "spec", "containers"))
            raise UnreadableError(template.place, f"This {self.kind} has no {path}. Check the indentation.")
        yield template["metadata"], template["spec"]


@attrs.frozen
class Defaults:
    """What other objects of a namespace decide for its pods: tokens by account, and limits by resource."""

    tokens: dict[str, Node] = attrs.Factory(dict)
    limits: dict[str, Node] = attrs.Factory(dict)

    def take_from(self, other: Object) -> None:
        if other.kind == "ServiceAccount":
            self.tokens[other.name] = other.node["automountServiceAccountToken"]
        elif other.kind == "LimitRange":
            for entry in other.node["spec"]["limits"].sequence():
                if values.text(entry["type"]) == "Container":
                    self.limits.update(entry["max"].mapping() | entry["default"].mapping())


def _pods_anywhere(node: Node) -> Iterator[tuple[Node, Node]]:
    """An operator's own kinds keep pods' specs where they like, so these are known by their containers."""
    children = node.value.values() if isinstance(node.value, dict) else node.value
    for child in () if isinstance(children, str | None) else children:
        listed = child["containers"].value if isinstance(child.value, dict) else None
        if isinstance(listed, list) and any(isinstance(c.value, dict) and c["image"] for c in listed):
            yield node["metadata"] if isinstance(node.value, dict) else node.holding(None), child
        else:
            yield from _pods_anywhere(child)


def read(name: str, text: str, notes: Notes) -> list[Object]:
    try:
        documents = parse(name, text, Scope("", {}, notes))
    except UnreadableError:
        if action := _ACTION.search(text):
            raise values.unrendered(Place(name, text.count("\n", 0, action.start()) + 1)) from None
        raise
    if not any(documents):
        raise UnreadableError(
            name, "There is no manifest in it. If a command made it, see whether that failed."
        )
    return [found for document in documents if document for found in _objects(document, "")]


def _objects(node: Node, implied_kind: str) -> Iterator[Object]:
    """The items of a PodList, as the API gives it, name no kind of their own."""
    if isinstance(node.value, list):
        kind, items = "", node
    else:
        kind, items = values.setting(node["kind"]) or implied_kind, node["items"]
        if not kind:
            raise UnreadableError(node.place, "This has no `kind`, so it is not a Kubernetes object.")
    if kind == "Kustomization" and values.text(node["apiVersion"]).startswith("kustomize.config."):
        raise UnreadableError(node.place, "Render it first: `kubectl kustomize DIRECTORY | isolate audit -`.")
    if not isinstance(items.value, list):
        yield Object(kind, node)
        return
    for item in items.sequence():
        yield from _objects(item, kind.removesuffix("List"))
