"""The methods are made from operations, and a caller should never notice."""

import asyncio
import importlib.metadata
import inspect
import pydoc

import pytest

import isolate
from isolate import AsyncSandbox, Sandbox

PUBLIC = [getattr(isolate, name) for name in isolate.__all__]


def test_the_version_is_the_distributions():
    assert isolate.__version__ == importlib.metadata.version("isolate-sandbox")


@pytest.mark.parametrize("kind", PUBLIC)
def test_help_shows_no_operation(kind):
    assert "Op[" not in pydoc.render_doc(kind)


@pytest.mark.parametrize(
    ("method", "name", "returned"),
    [
        (Sandbox.run, "Sandbox.run", "Result"),
        (AsyncSandbox.spawn, "AsyncSandbox.spawn", "AsyncSpawned"),
        (Sandbox.forward, "Sandbox.forward", "Forward"),
        (isolate.Files.read_bytes, "Files.read_bytes", "bytes"),
    ],
)
def test_a_method_has_its_own_name_and_result(method, name, returned):
    signature = inspect.signature(method)
    assert (method.__qualname__, signature.return_annotation) == (name, returned)
    assert next(iter(signature.parameters)) == "self"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Sandbox().run("1", timout=1), r"^Sandbox\.run\(\) got .* 'timout'. Did you mean 'timeout'"),
        (lambda: Sandbox().spawn(["sh"], tty=True), r"^Sandbox\.spawn\(\) got .* Did you mean 'pty'"),
        (lambda: Sandbox().exec(), r"^Sandbox\.exec\(\) missing 1 required positional argument: 'argv'"),
        (lambda: Sandbox().files.list(users=0), r"^Files\.list\(\) got .* Did you mean 'user'"),
        (lambda: asyncio.run(AsyncSandbox().shell("", cdw="")), r"^AsyncSandbox\.shell\(\) .* mean 'cwd'"),
    ],
)
def test_a_wrong_argument_names_the_method_that_was_called(call, message):
    with pytest.raises(TypeError, match=message):
        call()
