"""The remote handles keep up with the embedded ones, and the OpenAPI document with the routes."""

import inspect
import subprocess
import sys

import pytest

import isolate
from isolate.handles import spawned
from isolate.service.api import openapi
from isolate.service.api.calls import OPERATIONS
from isolate.service.client import files, interpreter, processes, sandbox
from isolate.service.protocol import operations

TWINS = {
    isolate.Sandbox: sandbox.RemoteSandbox,
    isolate.AsyncSandbox: sandbox.AsyncRemoteSandbox,
    isolate.Files: files.RemoteFiles,
    isolate.AsyncFiles: files.AsyncRemoteFiles,
    isolate.Spawned: processes.RemoteSpawned,
    isolate.AsyncSpawned: processes.AsyncRemoteSpawned,
    spawned.Input: processes.RemoteInput,
    spawned.AsyncInput: processes.AsyncRemoteInput,
    isolate.Interpreter: interpreter.RemoteInterpreter,
    isolate.AsyncInterpreter: interpreter.AsyncRemoteInterpreter,
}
# What a remote handle lacks on purpose, as "Class.method" or "Class.method(keyword)", with the reason.
LEFT_OUT = {}


def surface(kind, called):
    found = {}
    for name, member in inspect.getmembers(kind):
        if not name.startswith("_"):
            found[f"{called}.{name}"] = inspect.iscoroutinefunction(member)
            for each in inspect.signature(member).parameters.values() if callable(member) else ():
                found[f"{called}.{name}({each.name})"] = each.kind, each.default
    return found


@pytest.mark.parametrize("embedded", TWINS, ids=lambda kind: kind.__name__)
def test_a_remote_handle_has_every_method_and_keyword(embedded):
    wanted, has = (surface(kind, embedded.__name__) for kind in (embedded, TWINS[embedded]))
    lacking = {name for name in wanted if name not in has or has[name] != wanted[name]}
    assert lacking == LEFT_OUT.keys() & wanted.keys()


def test_the_description_places_every_method():
    """Ray's handle offers or refuses each by this."""
    methods = {
        name
        for kind in (isolate.Sandbox, isolate.Files)
        for name, _ in inspect.getmembers(kind, inspect.isfunction)
        if not name.startswith("_")
    }
    placed = operations.BY_VALUE + operations.WITH_OWN_ROUTES + operations.WITH_A_CLIENT
    assert methods - {"close"} == {*placed, *operations.FILES_BY_VALUE, *operations.FILE_CONTENTS}


def test_the_document_has_each_operation_with_its_arguments():
    document = openapi.document()
    assert {f"/v1/sandboxes/{{sandbox}}/{name}" for name in OPERATIONS} < document["paths"].keys()
    run = document["paths"]["/v1/sandboxes/{sandbox}/run"]["post"]
    arguments = run["requestBody"]["content"]["application/json"]["schema"]
    assert set(inspect.signature(isolate.Sandbox.run).parameters) - {"self"} < arguments["properties"].keys()
    assert (arguments["required"], arguments["properties"]["code"]) == (["code"], {"type": "string"})
    result = run["responses"]["200"]["content"]["application/json"]["schema"]["properties"]["result"]
    assert "exit_code" in document["components"]["schemas"][result["$ref"].rpartition("/")[2]]["properties"]
    assert all(each.summary for each in OPERATIONS.values())


def test_httpx_is_needed_only_to_make_a_client():
    script = """
import sys, isolate
assert not any(name.startswith("isolate.service") for name in sys.modules)
sys.modules["httpx"] = None
from isolate import *
Client()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.strip().endswith("pip install 'isolate-sandbox[client]'")


def test_a_command_without_httpx_names_the_extra_in_one_line():
    script = "import sys; sys.modules['httpx'] = None; from isolate.cli import main; main(['ps'])"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (125, 1)
    assert done.stderr.endswith("pip install 'isolate-sandbox[client]'\n")
