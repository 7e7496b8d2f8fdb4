"""Which tests each mode of `tests/run` takes. Without `--mode`, pytest takes all that it is given.

CI runs a test that no table here names as an ordinary user, on `process` and `gvisor` if it takes a backend.
Whatever that user has to skip, root runs. An entry of a table is the start of a test's id, after "tests/".
"""

import os

from tools.runner import tally

# The tests on one backend are a part, and the others are the "rest". Parts run side by side.
BACKENDS = ("landlock", "process", "gvisor", "podman", "docker")
WHOLE_IN_CI = ("process", "gvisor", "rest")


def _conformance(*names):
    return tuple(f"conformance/test_{name}" for name in names)


# What CI runs on the other backends, and on the newest Python.
SHORT = _conformance("guards", "hardening", "policy", "verify")
# What CI has no time for.
SLOWEST = (
    "backends/test_container.py::test_a_remote_engine_needs_nothing_of_linux",
    "backends/test_container.py::test_an_image_of_a_remote_engine",
    "backends/test_container.py::test_what_a_remote_engine_cannot_do",
    "integrations/test_ray.py::test_placement_grading_and_the_death_of_a_node",
)
# What CI has time for only on `process`.
SLOW_ON_GVISOR = (
    *_conformance("build", "compose", "hints", "interpreters", "languages"),
    "integrations/test_openai_agents",
    *(f"integrations/test_{name}_suite" for name in ("deepagents", "inspect_ai", "pydantic_ai")),
)
# Root has cgroups, and its sandboxes run under other ids than its own. So CI runs these as both users.
AS_ROOT_TOO_ON_GVISOR = _conformance("describe", "guards", "hardening", "limits", "mounts", "verify")
AS_ROOT_TOO = (
    *AS_ROOT_TOO_ON_GVISOR,
    *_conformance("files", "images", "lifetime", "policy", "snapshots"),
    "backends/test_hardening",
    "backends/test_launcher",
    "backends/test_process",
    "backends/test_spares",
    "describe/",
    "faults/test_kills",
    "faults/test_power_cut",
    "images/test_layers",
    "unit/test_cgroups",
)
QUICK = (*_conformance("exec", "files", "guards", "run", "spawn", "tools"), "test_layers", "unit/")


def pytest_addoption(parser):
    parser.addoption("--mode", choices=["quick", "short", "ci", "all"], help="take what this mode takes")
    parser.addoption("--parts", help=f"some of {', '.join(BACKENDS)} and rest, separated by commas")


def part_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters["backend"] if parameters.get("backend") in BACKENDS else "rest"


def takes(mode, name, part, *, as_root, user_skipped=False):
    """Whether `mode` runs the test `name`, which belongs to `part`."""
    if mode == "quick":
        return name.startswith(QUICK)
    if mode == "short" or (mode == "ci" and part not in WHOLE_IN_CI):
        return name.startswith(SHORT)
    if mode == "ci" and name.startswith(SLOWEST + SLOW_ON_GVISOR * (part == "gvisor")):
        return False
    if mode == "ci" and as_root and not name.startswith("integrations/"):  # those have no other user
        return user_skipped or name.startswith(AS_ROOT_TOO_ON_GVISOR if part == "gvisor" else AS_ROOT_TOO)
    return True


def pytest_collection_modifyitems(config, items):
    mode, parts = config.option.mode, config.option.parts
    recorder = config.pluginmanager.get_plugin("tally")
    skipped = {name for kind, name, _ in (tally.read(recorder.path) if recorder else ()) if kind == "skipped"}

    def is_taken(item):
        if item.get_closest_marker("lab"):
            return mode != "ci" or bool(item.get_closest_marker("lab_in_ci"))
        name, part = item.nodeid.removeprefix("tests/"), part_of(item)
        if parts and part not in parts.split(","):
            return False
        return takes(mode, name, part, as_root=os.geteuid() == 0, user_skipped=item.nodeid in skipped)

    config.hook.pytest_deselected(items=[item for item in items if not is_taken(item)])
    items[:] = filter(is_taken, items)
