"""Today's public surface, a line for each name. `python -m tests.released.listing` prints it."""

import json
import re
import tomllib
from pathlib import Path

import isolate
from isolate.notebook.usage import usage
from isolate.service.api import openapi
from isolate.service.core.service import Service
from isolate.service.core.store import Store
from isolate.service.e2b import routes as e2b
from isolate.service.server.metrics import Metrics
from tests import surface
from tests.host import CHECKOUT


def reference():
    for section, text in surface.sections().items():
        rows = re.findall(r"^\| `(.*?)` \| (.*) \|$", text, re.MULTILINE)
        for name, meaning in rows or ((name, "") for name in re.findall(r"`(\w+)`", text)):
            listed = meaning if section == "commands" else meaning.partition("Fields: ")[2]
            yield section, name, re.findall(r"`(.*?)`", listed)


def routes():
    """As a call, so that an argument can neither go nor become required."""
    document = openapi.document()
    for path, methods in document["paths"].items():
        for method in sorted(methods.keys() - {"parameters"}):
            body = methods[method].get("requestBody", {}).get("content", {}).get("application/json")
            schema = body["schema"] if body else {"properties": ()}
            names = [name if name in schema["required"] else f"{name}=..." for name in schema["properties"]]
            yield "routes", f"{method.upper()} {path}({', '.join(['*', *names]) * bool(names)})", []
    for name, schema in document["components"]["schemas"].items():
        yield "schemas", name, schema["properties"]


def server():
    service = Service(Store(Path("never-opened")))
    for route in e2b.routes(service):
        if "{rest:" not in route.path and route.path != "/sandboxes/metrics":  # those only refuse
            yield from (("e2b", f"{method} {route.path}", []) for method in route.methods - {"HEAD"})
    yield from (("metrics", family.name, []) for family in Metrics(service).collect())


def chart(schema, name="values"):
    if isinstance(schema, dict) and (keys := schema.get("properties")):
        yield "chart", name, keys
        for key, child in keys.items():
            yield from chart(child, f"{name}.{key}")


def rest():
    yield "commands", "%%isolate", surface.flags(usage)
    yield "attributes", "isolate", vars(isolate).keys() & {"__version__"}
    yield "attributes", "BuildError", [name for name in vars(isolate.BuildError("")) if name[0] != "_"]
    # The package has to read each, and not only the page to list it.
    source = "".join(path.read_text() for path in (CHECKOUT / "isolate").rglob("*.py"))
    yield "variables", "environment", sorted(set(re.findall(r'"(ISOLATE_[A-Z_]+)"', source)))
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    yield "extras", project["name"], project["optional-dependencies"]
    yield from chart(json.loads((CHECKOUT / "deploy/chart/values.schema.json").read_text()))


def lines():
    for section, name, parts in (*reference(), *routes(), *server(), *rest()):
        yield " ".join([section, "|", name, "|", *parts])


if __name__ == "__main__":
    print(*lines(), sep="\n")
