"""What a sandboxed kernel may tell Jupyter. Each message is built anew, from the fields named here.

A script in the notebook's page could open a terminal on the host. So there are no comms, which carry
widgets' scripts, no help links and no metadata, and every output is sanitised.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from ..host.rendering import safe_bundles, safe_text

# Gives the value to pass on, whatever it is given.
Rule = Callable[[Any], Any]


def _text(value: object) -> str:
    return safe_text(value) if isinstance(value, str) else ""


def _number(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**31 else None


def _one_of(*choices: str) -> Rule:
    return lambda value: value if value in choices else choices[0]


def _each(rule: Rule) -> Rule:
    return lambda value: [rule(item) for item in value] if isinstance(value, list) else []


def _fixed(constant: object) -> Rule:
    return lambda value: constant


def _record(**rules: Rule) -> Rule:
    def build(value: object) -> dict[str, Any]:
        given = value if isinstance(value, dict) else {}
        return {name: rule(given.get(name)) for name, rule in rules.items()}

    return build


def _bundle(value: object) -> dict[str, str]:
    return safe_bundles([value])[0] if isinstance(value, dict) and value else {}


def _transient(value: object) -> dict[str, str]:
    name = _text(value.get("display_id")) if isinstance(value, dict) else ""
    return {"display_id": name} if name else {}


def _pages(value: object) -> list[Any]:
    """What `name?` shows. Other payloads rewrite cells, or open the host's files."""
    page = _record(source=_fixed("page"), data=_bundle, start=_fixed(0))
    payloads = value if isinstance(value, list) else []
    return [page(item) for item in payloads[:1] if isinstance(item, dict) and item.get("source") == "page"]


def _version(value: object) -> str:
    return value if isinstance(value, str) and re.fullmatch(r"[\w.+]{1,20}", value) else ""


def _reply(**rules: Rule) -> Rule:
    usual = _record(status=_one_of("error", "ok", "aborted"), **rules)

    def build(value: object) -> dict[str, Any]:
        content: dict[str, Any] = usual(value)
        return content | _ERROR(value) if content["status"] == "error" else content

    return build


_EMPTY = _fixed({})
_ERROR = _record(ename=_text, evalue=_text, traceback=_each(_text))
_DISPLAY = _record(data=_bundle, metadata=_EMPTY, transient=_transient)

BROADCASTS: dict[str, Rule] = {
    "status": _record(execution_state=_one_of("idle", "busy")),
    "stream": _record(name=_one_of("stdout", "stderr"), text=_text),
    "execute_input": _record(code=_text, execution_count=_number),
    "execute_result": _record(data=_bundle, metadata=_EMPTY, execution_count=_number),
    "display_data": _DISPLAY,
    "update_display_data": _DISPLAY,
    "clear_output": _record(wait=bool),
    "error": _ERROR,
}
INPUT_REQUEST = _record(prompt=_text, password=bool)
REPLIES: dict[str, Rule] = {
    "execute_reply": _reply(execution_count=_number, payload=_pages, user_expressions=_EMPTY),
    "inspect_reply": _reply(found=bool, data=_bundle, metadata=_EMPTY),
    "complete_reply": _reply(matches=_each(_text), cursor_start=_number, cursor_end=_number, metadata=_EMPTY),
    "is_complete_reply": _record(
        status=_one_of("unknown", "complete", "incomplete", "invalid"), indent=_text
    ),
    "history_reply": _reply(history=_fixed([])),
    "comm_info_reply": _reply(comms=_EMPTY),
    "interrupt_reply": _reply(),
    "shutdown_reply": _reply(restart=bool),
    "kernel_info_reply": _reply(
        protocol_version=_fixed("5.3"),
        implementation=_fixed("ipython"),
        implementation_version=_version,
        banner=_text,
        help_links=_fixed([]),
        # This is saved in the notebook, and nbconvert imports what some of it names.
        language_info=_record(
            name=_fixed("python"),
            version=_version,
            mimetype=_fixed("text/x-python"),
            file_extension=_fixed(".py"),
            pygments_lexer=_fixed("ipython3"),
            codemirror_mode=_fixed({"name": "ipython", "version": 3}),
            nbconvert_exporter=_fixed("python"),
        ),
    ),
}
