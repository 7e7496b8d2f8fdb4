"""JSON Schema for the annotations of the operations, which are text."""

from __future__ import annotations

import ast
import functools
from typing import Any

import attrs

from ..protocol.values import RECORDS

Schema = dict[str, Any]

_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list, tuple),
    "object": (dict,),
}
_NAMES = {
    **dict.fromkeys(("str", "StrPath", "Language", "Literal"), "string"),
    **dict.fromkeys(("list", "tuple", "Sequence", "Iterable"), "array"),
    **dict.fromkeys(("dict", "Mapping"), "object"),
    **{"int": "integer", "float": "number", "bool": "boolean", "None": "null"},
}
_ALIASES = {"User": "str | int | None", "Timeout": "float | None", "Input": "str | bytes"}
_RECORDS = {kind.__name__: kind for kind in RECORDS}
_BYTES = {
    "type": "object",
    "properties": {"$bytes": {"type": "string", "contentEncoding": "base64"}},
    "required": ["$bytes"],
}


@functools.cache
def of(annotation: str) -> Schema:
    return _of(ast.parse(annotation, mode="eval").body)


def _of(node: ast.expr) -> Schema:
    if isinstance(node, ast.BinOp):
        sides = _of(node.left), _of(node.right)
        return {"anyOf": [choice for side in sides for choice in side.get("anyOf", [side])]}
    name = ast.unparse(node.value if isinstance(node, ast.Subscript) else node).rpartition(".")[2]
    if name in _ALIASES:
        return of(_ALIASES[name])
    if name in _RECORDS:
        return {"$ref": f"#/components/schemas/{name}"}
    if name not in _NAMES:
        return _BYTES if name == "bytes" else {}
    schema: Schema = {"type": _NAMES[name]}
    if isinstance(node, ast.Subscript) and name in ("list", "Sequence", "Iterable"):
        schema["items"] = _of(node.slice)
    elif name == "tuple":
        return {"type": "object", "properties": {"$tuple": schema}}
    return schema


def fits(value: object, annotation: str) -> bool:
    return _fits(value, of(annotation))


def _fits(value: Any, schema: Schema) -> bool:
    if "anyOf" in schema:
        return any(_fits(value, choice) for choice in schema["anyOf"])
    if schema is _BYTES:
        return type(value) is bytes
    if "type" in schema and type(value) not in _TYPES[schema["type"]]:
        return False
    return "items" not in schema or all(_fits(item, schema["items"]) for item in value)


def components() -> dict[str, Schema]:
    return {
        name: {
            "type": "object",
            "description": (kind.__doc__ or "").partition("\n")[0],
            "properties": {
                "$type": {"const": name},
                **{field.alias: of(str(field.type)) for field in attrs.fields(kind)},
            },
            "required": ["$type"],
        }
        for name, kind in _RECORDS.items()
    }
