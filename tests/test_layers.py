"""Imports point one way. Those inside functions count too, and those only for a type checker do not."""

import ast
import importlib.util
import sys

import isolate
from tests.host import CHECKOUT

# From the top down. A module is in the layer of its longest prefix, and may import that layer and lower ones.
LAYERS = [
    "__main__",
    "cli notebook",
    "integrations",
    "__init__ audit.comparison audit.doctor audit.setups audit.starter",
    "pool",
    "sandbox",
    "checking files spawned client.outside",
    "audit.verify audit.reach audit.trials audit.prober audit.probes audit.canaries forward",
    "client changes network packages snapshots",
    "audit",
    "backends",
    "plan",
    "network.inside profiles",
    "rootfs images",
    "policy result engine",
    "linux network.addresses network.rules paths rendering tether",
    "errors guest leftovers",
    "protocol",
]
DEPTH = {prefix: depth for depth, layer in enumerate(LAYERS) for prefix in layer.split()}
# IPython looks for its hook in the top package.
UPWARDS = {("__init__", "notebook.magic")}
# RayPool is a third kind of pool.
NOT_PUBLIC = {("integrations.ray.pool", "pool.pool")}

PACKAGE = CHECKOUT / "isolate"


def statements(node):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import | ast.ImportFrom):
            yield child
        elif isinstance(child, ast.stmt | ast.excepthandler | ast.match_case) and not (
            isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"
        ):
            yield from statements(child)


def imports():
    """Each module, a module that it imports, and the name that it takes from there."""
    for path in sorted(PACKAGE.rglob("*.py")):
        parts = path.relative_to(CHECKOUT).with_suffix("").parts
        for node in statements(ast.parse(path.read_text())):
            for alias in node.names:
                if isinstance(node, ast.Import):
                    yield ".".join(parts[1:]), alias.name, None
                    continue
                spelled = "." * node.level + (node.module or "")
                origin = importlib.util.resolve_name(spelled, ".".join(parts[:-1]))
                member = CHECKOUT.joinpath(*origin.split("."), alias.name)
                if member.is_dir() or member.with_suffix(".py").exists():
                    yield ".".join(parts[1:]), f"{origin}.{alias.name}", None
                else:
                    yield ".".join(parts[1:]), origin, alias.name


IMPORTS = list(imports())
OURS = [
    (module, origin.partition(".")[2] or "__init__", name)
    for module, origin, name in IMPORTS
    if origin.partition(".")[0] == "isolate"
]


def depth_of(module):
    prefixes = [prefix for prefix in DEPTH if f"{module}.".startswith(f"{prefix}.")]
    assert prefixes, f"Give {module} a place in LAYERS."
    return DEPTH[max(prefixes, key=len)]


def test_no_module_imports_from_a_higher_layer():
    assert {(module, origin) for module, origin, _ in OURS if depth_of(origin) < depth_of(module)} == UPWARDS


def test_the_guest_needs_only_the_protocol_and_the_standard_library():
    inside = ("guest", "protocol")
    ours = {origin.partition(".")[0] for module, origin, _ in OURS if module.startswith(inside)}
    others = {origin.partition(".")[0] for module, origin, _ in IMPORTS if module.startswith(inside)}
    assert ours == set(inside)
    assert others - sys.stdlib_module_names == {"isolate"}


def test_the_adapters_use_only_the_public_interface():
    public = {"__init__": isolate.__all__, "backends": isolate.backends.__all__}
    assert {
        (module, origin)
        for module, origin, name in OURS
        if module.startswith("integrations")
        and not origin.startswith("integrations")
        and name not in public.get(origin, ())
    } == NOT_PUBLIC
