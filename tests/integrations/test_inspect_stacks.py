"""A task that was written for Docker runs on isolate as it is."""

import os

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import ComposeConfig, SandboxEnvironmentSpec, sandbox

from isolate import images
from isolate.integrations import _inspect_stacks
from isolate.integrations.inspect_ai import IsolateConfig, _settings_of
from tests.support import built

DOCKERFILE = "FROM base.test/base\nWORKDIR /task\nRUN head -c 8 /dev/urandom | od -An -tx8 > built\n"
STACK = """
services:
  victim:
    build: .
    command: sh -c 'echo $$FLAG > index.html; exec httpd -f'
    environment: [FLAG=$SAMPLE_METADATA_FLAG]
    healthcheck: {test: "wget -qO- localhost"}
  attacker:
    image: base.test/base
    x-default: true
    command: tail -f /dev/null
    init: true
"""


@pytest.fixture(scope="module", autouse=True)
def _base(backend, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, built.cache(tmp_path_factory.mktemp("cache"), patch):
        images.tag(built.archive(tmp_path_factory.mktemp("image")), "base.test/base")
        yield


@pytest.fixture
def task_directory(backend, tmp_path, monkeypatch):
    if not isinstance(backend, str):
        pytest.skip("a task's own files name no backend object")
    monkeypatch.setenv("ISOLATE_BACKEND", backend)
    (folder := tmp_path / "task").mkdir()
    (folder / "Dockerfile").write_text(DOCKERFILE)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def notices(monkeypatch):
    _inspect_stacks._tell_of_network.cache_clear()
    told = []
    monkeypatch.setattr(_inspect_stacks.logger, "warning", lambda text, *values: told.append(text % values))
    return told


@solver
def run_in(*steps):
    async def solve(state, generate):
        results = [await sandbox(service).exec(["sh", "-c", script]) for service, script in steps]
        state.output.completion = "|".join((result.stdout + result.stderr).strip() for result in results)
        return state

    return solve


def evaluate(spec, *steps, samples=None, status="success"):
    task = Task(
        samples or [Sample("Go.", target="x")], solver=run_in(*steps), scorer=includes(), sandbox=spec
    )
    override = None if getattr(spec, "type", None) == "isolate" else "isolate"
    [log] = eval(
        task, model="mockllm/model", sandbox=override, log_dir=f"{os.environ['XDG_STATE_HOME']}/logs"
    )
    assert log.status == status, log.error and log.error.traceback
    return log


def test_a_task_with_two_services_passes_with_one_build(task_directory, notices):
    (task_directory / "compose.yaml").write_text(STACK)
    samples = [Sample("Go.", target=flag, metadata={"flag": flag}) for flag in ("one", "two", "three")]
    log = evaluate("docker", (None, "wget -qO- victim"), ("victim", "cat built"), samples=samples)
    assert log.results.scores[0].metrics["accuracy"].value == 1
    flags, builds = zip(*(sample.output.completion.split("|") for sample in log.samples), strict=True)
    assert flags == ("one", "two", "three")
    assert [len(build) for build in set(builds)] == [16]
    [notice] = notices
    assert 'network.allow = ["*:*"]' in notice


def test_a_dockerfile_is_built_under_the_policy_beside_it(task_directory, notices):
    (task_directory / "isolate.toml").write_text('env = {A = "set"}\nnetwork.allow = ["outside.test"]\n')
    log = evaluate("docker", (None, "pwd; ls; echo $A $http_proxy"))
    assert log.samples[0].output.completion.split() == ["/task", "built", "set"]
    assert not notices


def test_a_compose_config_takes_its_policy_from_the_variable(task_directory, tmp_path, monkeypatch):
    (tmp_path / "policy.toml").write_text('env = {A = "set"}\n')
    monkeypatch.setenv("ISOLATE_INSPECT_POLICY", str(tmp_path / "policy.toml"))
    monkeypatch.chdir(tmp_path)
    config = ComposeConfig(services={"default": {"build": str(task_directory), "user": "app"}})
    log = evaluate(SandboxEnvironmentSpec("docker", config), (None, "ls; id -un; echo $A"))
    assert log.samples[0].output.completion.split() == ["built", "app", "set"]
    assert read_eval_log(log.location).eval.sandbox.config == config


@pytest.mark.parametrize(
    ("service", "message"),
    [("default: {image: x, volumes: [.:/task]}", "may only be read"), ("other: {image: x}", "x-default")],
)
def test_what_dockers_provider_refuses_is_refused(task_directory, service, message):
    (task_directory / "other.yaml").write_text(f"services:\n  {service}\n")
    spec = SandboxEnvironmentSpec("isolate", IsolateConfig(compose="other.yaml"))
    assert message in evaluate(spec, status="error").error.message


def test_a_config_without_a_policy_takes_it_from_the_variable(monkeypatch):
    monkeypatch.setenv("ISOLATE_INSPECT_POLICY", "common.toml")
    assert _settings_of(IsolateConfig(compose="compose.yaml"))[0].policy == "common.toml"
    assert _settings_of(IsolateConfig(policy="own.toml"))[0].policy == "own.toml"
