"""Imports point one way. Those inside functions count, and so do those that only a type checker sees."""

import ast
import graphlib
import importlib.util
import sys

import isolate
from tests.host import CHECKOUT

# From the top down. A folder may import itself and the layers beneath it, but not its neighbours in a layer.
LAYERS = [
    "__main__",
    "cli",
    "integrations",
    "__init__",
    "service",
    "audit compose doctor notebook pool",
    "builder",
    "handles",
    "verify",
    "session",
    "describe formats interpreters network packages snapshots",
    "backends",
    "guest profiles",
    "plan",
    "images",
    "policy result",
    "host",
    "data linux",
    "errors shared",
]
DEPTH = {folder: depth for depth, layer in enumerate(LAYERS) for folder in layer.split()}
# RayPool is a third kind of pool, and its handle follows the description of what works from afar.
NOT_PUBLIC = {
    ("integrations.ray.pool", "pool.pool"),
    ("integrations.ray.lease", "service.protocol.operations"),
}

PACKAGE = CHECKOUT / "isolate"


def imports():
    """Each module, a module that it imports, and the name that it takes from there."""
    for path in sorted(PACKAGE.rglob("*.py")):
        parts = path.relative_to(CHECKOUT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                if isinstance(node, ast.Import):
                    yield ".".join(parts[1:]), alias.name, None
                    continue
                spelled = "." * node.level + (node.module or "")
                origin = importlib.util.resolve_name(spelled, ".".join(parts[:-1]))
                member = CHECKOUT.joinpath(*origin.split("."), alias.name)
                if (member / "__init__.py").exists() or member.with_suffix(".py").exists():
                    yield ".".join(parts[1:]), f"{origin}.{alias.name}", None
                else:
                    yield ".".join(parts[1:]), origin, alias.name


IMPORTS = list(imports())
OURS = [
    (module, origin.partition(".")[2] or "__init__", name)
    for module, origin, name in IMPORTS
    if origin.partition(".")[0] == "isolate"
]


def folder_of(module):
    return module.partition(".")[0]


def test_each_folder_has_one_layer():
    assert sorted(" ".join(LAYERS).split()) == sorted({folder_of(module) for module, _, _ in IMPORTS})


def test_a_folder_imports_only_from_lower_layers():
    crossing = {(module, origin) for module, origin, _ in OURS if folder_of(module) != folder_of(origin)}
    assert {(a, b) for a, b in crossing if DEPTH[folder_of(b)] <= DEPTH[folder_of(a)]} == set()


def test_no_modules_import_each_other_in_a_circle():
    graph = graphlib.TopologicalSorter()
    for module, origin, _ in OURS:
        graph.add(module.removesuffix(".__init__"), origin)
    graph.prepare()  # raises CycleError, which names the circle
    assert "errors" in graph.get_ready()


def test_only_what_starts_the_guest_agent_imports_it():
    importers = {module for module, origin, _ in OURS if folder_of(origin) == "guest"}
    sent_in = "interpreters.inside"  # as text, so nothing on the host imports it
    assert set(map(folder_of, importers - {sent_in})) == {"guest", "backends"}
    assert not [module for module, origin, _ in OURS if origin == sent_in]


def test_the_guest_needs_only_the_shared_code_and_the_standard_library():
    inside = {"guest", "shared"}
    ours = {folder_of(origin) for module, origin, _ in OURS if folder_of(module) in inside}
    others = {folder_of(origin) for module, origin, _ in IMPORTS if folder_of(module) in inside}
    assert ours == inside
    assert others - sys.stdlib_module_names == {"isolate"}


def test_the_adapters_use_only_the_public_interface():
    public = {"__init__": isolate.__all__, "backends": isolate.backends.__all__, "errors": ["needs_extra"]}
    assert {
        (module, origin)
        for module, origin, name in OURS
        if module.startswith("integrations")
        and not origin.startswith("integrations")
        and name not in public.get(origin, ())
    } == NOT_PUBLIC
