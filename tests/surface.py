"""The public surface, as the tables of docs/reference.md. `python -m tests.surface` writes them there."""

import ast
import inspect
import re

import attrs
import click

import isolate
from isolate import backends
from isolate.backends import toolkit
from isolate.cli import main
from isolate.handles import spawned
from isolate.policy.flags import sandbox_options
from isolate.service import client
from isolate.service.client import processes
from tests.host import CHECKOUT

PAGE = CHECKOUT / "docs/reference.md"
# The classes that a caller makes. The others are handed out, and their constructors are private.
MADE = {"Sandbox", "Client", "Compose", "Pool", "Policy", "Limits", "Mount", "Network", "Secret"}
MADE |= {*backends.__all__} - {"Backend"}
# These have no public name, but their methods are public.
PARTS = {"Spawned": {"stdin": spawned.Input, "stdout": spawned.Output}}


def summary(name, text):
    assert text, f"{name} is public, and needs a docstring."
    return " ".join(text.partition("\n\n")[0].split())


def signature(function, is_method=True):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters]
    bare = bare[1:] if inspect.isfunction(function) and is_method else bare
    return re.sub(r"<function \w+ at \w+>|NOTHING|Ellipsis", "...", str(inspect.Signature(bare)))


def members(kind):
    """Its methods and properties, as they are called, each with its docstring."""
    fields = attrs.fields_dict(kind) if attrs.has(kind) else {}
    for owner in reversed([base for base in kind.__mro__ if base.__module__.startswith("isolate")]):
        for name, member in vars(owner).items():
            function = getattr(member, "__func__", member)
            if name.startswith("_") or name in fields:
                continue
            if isinstance(member, property):
                yield name, member.__doc__
            elif inspect.isfunction(function):
                yield name + signature(function), function.__doc__


def rows_of_class(name, kind):
    text = summary(name, kind.__doc__)
    if inspect.isfunction(kind):
        yield name + ("" if name.endswith("_async") else signature(kind, is_method=False)), text
        return
    if name.startswith("Async"):
        twin = getattr(isolate, name.removeprefix("Async"))
        assert dict(members(kind)).keys() == dict(members(twin)).keys(), f"{name} differs from its twin."
        yield name, text
        return
    fields = (
        [f"`{field.name}`" for field in attrs.fields(kind) if field.name[0] != "_"] if attrs.has(kind) else []
    )
    if name in MADE:
        yield name + signature(kind), text
    else:
        yield name, text + f" Fields: {', '.join(fields)}." * bool(fields)
    # A backend's methods are the provisional interface.
    owners = {} if name in backends.__all__ else {name: kind}
    owners |= {f"{name}.{part}": of for part, of in PARTS.get(name, {}).items()}
    for prefix, owner in owners.items():
        yield from ((f"{prefix}.{member}", summary(member, doc)) for member, doc in members(owner))


def classes(module, first=()):
    names = dict.fromkeys(
        [*first, *sorted(module.__all__, key=lambda name: name.removeprefix("Async") + name[::-1])]
    )
    return [row for name in names for row in rows_of_class(name, getattr(module, name))]


def remote():
    """What a client hands out has beyond its embedded twin. These classes have no public name."""
    for name, kind, twin in (
        ("sb", client.RemoteSandbox, isolate.Sandbox),
        ("spawned", processes.RemoteSpawned, isolate.Spawned),
    ):
        own = ((member, doc) for member, doc in members(kind) if not hasattr(twin, member.partition("(")[0]))
        yield from ((f"{name}.{member}", summary(member, doc)) for member, doc in own)
    yield from rows_of_class("record", client.SandboxInfo)


def integrations():
    """They are read, not imported, since their frameworks may be missing."""
    for path in sorted((CHECKOUT / "isolate/integrations").glob("[a-z]*")):
        files = sorted(path.glob("*.py")) if path.is_dir() else [path]
        nodes = [node for file in files for node in ast.parse(file.read_text()).body]
        (listed,) = (
            n.value for n in nodes if isinstance(n, ast.Assign) and ast.unparse(n.targets) == "__all__"
        )
        for name in ast.literal_eval(listed):
            (node,) = (node for node in nodes if getattr(node, "name", None) == name)
            yield f"{path.stem}.{name}", summary(name, ast.get_docstring(node))


def flags(command):
    return ["/".join(p.opts) for p in command.params if isinstance(p, click.Option)]


def commands(command=main, words="isolate"):
    common = flags(click.command()(sandbox_options(lambda: None)))
    if command is main:
        yield "POLICY", " ".join(f"`{flag}`" for flag in common)
    own = flags(command)
    if set(common) <= set(own):
        own = ["POLICY", *(flag for flag in own if flag not in common)]
    if own or not isinstance(command, click.Group):
        yield words, " ".join(f"`{flag}`" for flag in own)
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{words} {name}")


def table(head, rows):
    lines = (f"| `{name}` | {text} |\n" for name, text in rows)
    return f"| {head} |\n|---|---|\n{''.join(lines)}"


def sections():
    return {
        "isolate": table("Name | Meaning", classes(isolate, ["Sandbox", "AsyncSandbox", "Result", "Policy"])),
        "remote": table("Name | Meaning", remote()),
        "backends": table("Name | Meaning", classes(backends)),
        "toolkit": ", ".join(f"`{name}`" for name in toolkit.__all__) + ".\n",
        "integrations": table("Name | Meaning", integrations()),
        "commands": table("Command | Flags", commands()),
    }


def page():
    """The page as it should be."""
    text = PAGE.read_text()
    for name, section in sections().items():
        before, mark, rest = text.partition(f"<!-- generated: {name} -->\n")
        assert mark, name
        text = f"{before}{mark}\n{section}\n{rest[rest.index('<!-- end -->') :]}"
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
