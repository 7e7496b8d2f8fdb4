"""Tasks of our own, through the real Harbor. It needs Python 3.12, so `tests/run -s harbor` runs this."""

import asyncio
import contextlib
import json
import shlex
import shutil
import textwrap

import pytest
from harbor.cli.main import app
from harbor.environments.base import HealthcheckError
from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.config import TrialConfig
from harbor.models.trial.paths import TrialPaths
from harbor.trial.trial import Trial
from typer.testing import CliRunner

from isolate import ComposeError, Network, Policy, PolicyError, Secret, images
from isolate.integrations import _harbor_stacks
from isolate.integrations.harbor import IsolateEnvironment
from tests.host import CHECKOUT
from tests.support import archives, built, docs, servers

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:Task.checksum")]

CLASS = "isolate.integrations.harbor:IsolateEnvironment"
BASE = "base.test/base"
DOCKERFILE = f"FROM {BASE}\nRUN echo built > /origin\n"


@pytest.fixture(scope="module", autouse=True)
def _base(backend, tmp_path_factory):
    if not isinstance(backend, str):
        pytest.skip("--ek names no backend object")
    with pytest.MonkeyPatch.context() as patch, built.cache(tmp_path_factory.mktemp("cache"), patch):
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        accounts = b"root:x:0:0::/root:/bin/sh\napp:x:1234:50::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n"
        layer = archives.file("etc/passwd", accounts), archives.file("origin", b"pulled\n")
        images.tag(built.archive(tmp_path_factory.mktemp("image"), *layer), BASE)
        yield


@pytest.fixture
def task(tmp_path):
    """Writes a task's files. `toml` is its task.toml."""

    def task(toml="", files=()):
        given = {"task.toml": toml, "instruction.md": "Do it.", "environment/Dockerfile": DOCKERFILE}
        for name, text in {**given, **dict(files)}.items():
            if text is not None:
                (path := tmp_path / "task" / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_text("#!/bin/sh\n" * name.endswith(".sh") + textwrap.dedent(text))
        return tmp_path / "task"

    return task


@pytest.fixture
def options(backend, tmp_path):
    def options(policy):
        (tmp_path / "policy.toml").write_text(f"version = 1\n{policy}")
        return {"backend": backend, "policy": str(tmp_path / "policy.toml")}

    return options


@pytest.fixture
def trial(options, tmp_path):
    async def trial(folder, policy="", **more):
        config = TrialConfig(
            task={"path": folder},
            trials_dir=tmp_path / "trials",
            agent={"name": "oracle"},
            environment={"import_path": CLASS, "kwargs": {**options(policy), **more}},
        )
        result = await (await Trial.create(config)).run()
        return result, tmp_path / "trials" / result.trial_name

    return trial


@pytest.fixture
def started(options, tmp_path):
    """An environment, as a trial starts it. `settings` are those of [environment]."""

    @contextlib.asynccontextmanager
    async def started(folder, policy="", *, force_build=False, arguments=(), **settings):
        environment = IsolateEnvironment(
            *(folder / "environment", "task", "session", TrialPaths(tmp_path), EnvironmentConfig(**settings)),
            **options(policy),
            **dict(arguments),
        )
        try:
            await environment.start(force_build)
            yield environment
        finally:
            await environment.stop(delete=True)

    return started


@pytest.fixture
def notices(caplog):
    _harbor_stacks.tell_of_network.cache_clear()
    return lambda: [record.getMessage() for record in caplog.records if record.name == "isolate.harbor"]


def reward(result):
    assert not result.exception_info, result.exception_info.exception_traceback
    return result.verifier_result.rewards["reward"]


def granting(*granted):
    pins = ", ".join(f'"{server.name}" = "127.0.0.1"' for server in granted)
    return f"network.allow = {json.dumps([server.entry for server in granted])}\nnetwork.hosts = {{{pins}}}\n"


def test_the_manuals_command_passes_with_the_solution_and_fails_without(
    backend, tmp_path, monkeypatch, notices
):
    shutil.copytree(CHECKOUT / "examples/harbor_task", tmp_path / "examples/harbor_task")
    for file in (tmp_path / "examples/harbor_task/environment").iterdir():
        file.write_text(file.read_text().replace("busybox:1.37", BASE))
    monkeypatch.chdir(tmp_path)
    script = docs.BLOCK.search((CHECKOUT / "docs/harbor.md").read_text())[2].replace("\\\n", "")
    command = script.splitlines()[-1].removeprefix("harbor ").replace("=gvisor", f"={backend}")
    rewards = {}
    for agent in "oracle", "nop":
        words = [*shlex.split(command.replace("oracle", agent)), "--job-name", agent]
        outcome = CliRunner().invoke(app, words, catch_exceptions=False)
        assert outcome.exit_code == 0, outcome.output
        [result] = (json.loads(file.read_text()) for file in tmp_path.glob(f"jobs/{agent}/*/result.json"))
        assert not result["exception_info"], result["exception_info"]["exception_traceback"]
        rewards[agent] = result["verifier_result"]["rewards"]["reward"]
    assert rewards == {"oracle": 1, "nop": 0}
    [notice] = notices()
    assert 'network.allow = ["*:*"]' in notice


async def test_a_daemon_is_there_for_the_tests_and_a_sidecars_files_are_collected(task, trial):
    toml = """
        artifacts = [{source = "/evidence", service = "side"}, {source = "/origin", service = "side"}]
        agent.user = "app"
        environment = {workdir = "/tmp/new", env = {WORD = "$5"}, healthcheck.command = "test -f /origin"}
        verifier.collect = [{service = "side", command = "mkdir /evidence; echo $WORD$OWN > /evidence/a"}]
    """
    side = f"{{image: {BASE}, environment: ['OWN=${{WORD}}0']}}"
    files = {
        "environment/docker-compose.yaml": f"services: {{side: {side}}}",
        "solution/solve.sh": 'echo "$(id -un) $PWD $WORD" > /tmp/index.html; httpd -p 8000 -h /tmp',
        "tests/test.sh": "wget -qO- localhost:8000; id -un; echo 1 > /logs/verifier/reward.txt",
    }
    result, folder = await trial(task(toml, files))
    assert reward(result) == 1
    assert (folder / "verifier/test-stdout.txt").read_text() == "app /tmp/new $5\nroot\n"
    assert (folder / "artifacts/evidence/a").read_text() == "$50\n"
    assert (folder / "artifacts/origin").read_text() == "pulled\n"


@pytest.mark.parametrize(
    ("mode", "reached"),
    [
        ('network_mode = "public"', {"listed.test", "granted.test"}),
        ('network_mode = "allowlist"\nallowed_hosts = ["listed.test", "127.0.0.1", "::1"]', {"listed.test"}),
        ('network_mode = "no-network"', set()),
    ],
)
async def test_a_task_reaches_what_both_it_and_the_caller_allow(task, trial, notices, mode, reached):
    with contextlib.ExitStack() as stack:
        names = "listed.test", "granted.test", "127.0.0.1"
        listed, granted, other = canaries = [stack.enter_context(servers.serving(name)) for name in names]
        fetch = "; ".join(f"wget -qO- {canary.url}/WHO" for canary in canaries)
        side = {
            "image": BASE,
            "command": ["sh", "-c", f"{fetch.replace('WHO', 'side')}; touch /done; exec sleep 600"],
            "healthcheck": {"test": "test -f /done"},
        }
        files = {
            "environment/Dockerfile": f"FROM {BASE}\nRUN wget -qO- {granted.url}/build\n",
            "environment/docker-compose.yaml": json.dumps({"services": {"side": side}}),
            "solution/solve.sh": fetch.replace("WHO", "main"),
            "tests/test.sh": "echo 1 > /logs/verifier/reward.txt",
        }
        result, _ = await trial(task(f"[environment]\n{mode}", files), granting(listed, granted))
        assert reward(result) == 1
        seen = {(canary.name, request.path) for canary in canaries for request in canary.seen}
        assert seen == {
            ("granted.test", "/build"),
            *((n, who) for n in reached for who in ("/main", "/side")),
        }
        assert not other.connections
    assert len(notices()) == ("allowlist" in mode)


async def test_a_network_that_changes_between_phases_is_refused(task, trial):
    folder = task('agent.network_mode = "no-network"', {"solution/solve.sh": "", "tests/test.sh": ""})
    with pytest.raises(ValueError, match="cannot change network policy"):
        await trial(folder)


async def test_commands_and_files(task, started, tmp_path):
    (tree := tmp_path / "tree").mkdir()
    (tree / "new").write_text("new\n")
    async with started(task(), healthcheck={"command": "false", "retries": 1}) as environment:
        result = await environment.exec("id -u; pwd; echo $A >&2; exit 3", "/tmp", {"A": "b"}, user=1234)
        assert (result.stdout, result.stderr, result.return_code) == ("1234\n/tmp\n", "b\n", 3)
        for bad in {"cwd": "/missing"}, {"user": "missing"}:
            result = await environment.exec("true", **bad)
            assert result.return_code
            assert "missing" in result.stderr
        with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
            await environment.exec("sleep 600", timeout_sec=1)
        with pytest.raises(HealthcheckError):
            await environment.run_healthcheck()

        pieces = asyncio.Queue()
        with environment.scoped_output_callback(lambda *piece: pieces.put(piece)):
            running = asyncio.create_task(environment.exec("printf x >&2; sleep 600"))
        assert await pieces.get() == ("x", "stderr")
        running.cancel()
        await asyncio.wait([running])

        await environment.upload_dir(tree, "/srv/app")
        await environment.upload_file(tree / "new", "/srv/app/src")
        await environment.upload_file(tree / "new", "/srv/app/more/renamed")
        (back := tmp_path / "back").mkdir()
        (back / "kept").write_text("kept\n")
        await environment.download_dir("/srv/app", back)
        assert {str(path.relative_to(back)) for path in back.rglob("*") if path.is_file()} == {
            *("kept", "a", "b", "src/inner/c", "new", "src/new", "more/renamed")
        }
        await environment.download_file("/etc/secret", tmp_path / "deep/er/secret")
        assert (tmp_path / "deep/er/secret").read_text() == built.SECRET
        await environment.stop_service("main")
        assert not environment.stack["main"].alive


@pytest.mark.parametrize(("force_build", "origin"), [(False, "pulled\n"), (True, "built\n")])
async def test_an_image_wins_over_the_dockerfile_unless_a_build_is_forced(task, started, force_build, origin):
    async with started(task(), docker_image=BASE, force_build=force_build) as environment:
        assert (await environment.exec("cat /origin")).stdout == origin


async def test_an_image_alone_gets_the_tasks_files_and_the_callers_mounts(task, started, tmp_path):
    folder = task(files={"environment/Dockerfile": None, "environment/data": "data\n"})
    (shown := tmp_path / "shown").mkdir()
    (shown / "file").write_text("shown\n")
    mounts = [{"type": "bind", "source": str(shown), "target": "/shown", "read_only": True}]
    async with started(
        folder, docker_image=BASE, workdir="/new", arguments={"mounts": mounts}
    ) as environment:
        result = await environment.exec("cat data /shown/file; touch /shown/file")
        assert (result.stdout, result.return_code) == ("data\nshown\n", 1)


async def test_resources_are_the_tasks_up_to_the_callers(task, started, recwarn):
    asked = {"docker_image": BASE, "cpus": 1.5, "memory_mb": 1024, "storage_mb": 64}
    async with started(task(), 'limits = {memory = "512MiB", timeout = 1}', **asked) as environment:
        sandbox = environment.stack["main"]
        limits = sandbox.policy.limits
        assert (limits.cpus, limits.memory, limits.disk) == (1.5, 512 << 20, 64 << 20)
        assert (await sandbox.describe()).storage == "disk"
        with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
            await environment.exec("sleep 600")
    assert any("more than limits.memory" in str(warning.message) for warning in recwarn)


async def test_a_key_that_harbor_passes_in_stays_outside_if_it_is_a_secret(task, started, monkeypatch):
    monkeypatch.setenv("KEY", "the-real-key")
    with servers.serving("api.test") as api:
        policy = f'{granting(api)}secrets = [{{name = "KEY", from_env = "KEY", hosts = ["{api.entry}"]}}]'
        network = {"network_policy": NetworkPolicy(network_mode="allowlist", allowed_hosts=["api.test"])}
        async with started(
            task(), policy, docker_image=BASE, env={"COPY": "${KEY}"}, arguments=network
        ) as found:
            script = f'env; echo the-real-key; wget -qO- --header "Key: $KEY" {api.url}'
            env = {"KEY": "another-key", "ALIAS": "the-real-key", "HEADER": '"Bearer the-real-key"'}
            result = await found.exec(script, env=env)
        assert "the-real-key" not in result.stdout
        assert 'HEADER="Bearer isolate-secret-' in result.stdout
        assert [request.headers["Key"] for request in api.seen] == ["the-real-key"]


def test_a_short_secret_is_replaced_only_where_it_is_the_whole_value():
    policy = Policy(network=Network(allow=["api.test"]), secrets=[Secret("KEY", "test", ["api.test"])])
    found = _harbor_stacks.without_secrets({"COPY": "test", "FOLDER": "/tests"}, policy)
    assert found == {"COPY": policy.secrets[0].placeholder, "FOLDER": "/tests"}


@pytest.mark.parametrize(("asked", "given"), [(None, (2, 3)), (1, (2,)), (0, ())])
def test_a_task_gets_no_more_gpus_than_it_names(task, options, tmp_path, asked, given):
    arguments = task() / "environment", "task", "session", TrialPaths(tmp_path), EnvironmentConfig(gpus=asked)
    stack = IsolateEnvironment(*arguments, **options("gpus = [2, 3]"))._new_stack(force_build=False)
    assert stack._core.project.services["main"].policy.gpus == given


@pytest.mark.parametrize(
    ("settings", "compose", "message"),
    [
        ({"gpus": 1}, None, 'gpus = "all"'),
        ({"docker_image": "OUTSIDE"}, None, "outside"),
        ({}, "services: {main: {privileged: true}}", "privileged"),
        ({}, "services: {main: {volumes: ['OUTSIDE:/host:ro']}}", "outside the project"),
        ({}, "services: {main: {volumes: ['.:/task']}}", "may only be read"),
    ],
)
async def test_a_task_gets_nothing_of_the_host_by_asking(task, started, tmp_path, settings, compose, message):
    (outside := tmp_path / "canary").mkdir()
    settings = json.loads(json.dumps(settings).replace("OUTSIDE", str(outside)))
    folder = task(
        files={"environment/docker-compose.yaml": compose and compose.replace("OUTSIDE", str(outside))}
    )
    with pytest.raises((PolicyError, ComposeError), match=message):
        async with started(folder, **settings):
            pass


@pytest.mark.parametrize("link", ["environment", "environment/docker-compose.yaml"])
async def test_a_tasks_link_leads_out_only_to_what_is_readable(task, trial, tmp_path, monkeypatch, link):
    files = {
        "environment/docker-compose.yaml": "services: {}",
        "solution/solve.sh": "echo 1 > /solved",
        "tests/test.sh": "cp /solved /logs/verifier/reward.txt",
    }
    folder = task(files=files)
    (outside := tmp_path / "canary").mkdir()
    (folder / link).symlink_to((folder / link).rename(outside / "moved"))
    result, _ = await trial(folder)
    assert "leads out of the task" in result.exception_info.exception_traceback
    monkeypatch.setenv("HOME", str(tmp_path))
    result, _ = await trial(folder, readable=["~/canary"])
    assert reward(result) == 1


async def test_a_verifier_may_have_a_sandbox_of_its_own(task, trial):
    toml = f"""
        artifacts = ["/tmp/answer"]
        environment.docker_image = "{BASE}"
        verifier.environment = {{network_mode = "no-network"}}
    """
    files = {
        "environment/Dockerfile": None,
        "solution/solve.sh": "echo 1 > /tmp/answer; touch /tmp/litter",
        "tests/Dockerfile": f"FROM {BASE}\nCOPY --chmod=755 test.sh /tests/\n",
        "tests/test.sh": "test -e /tmp/litter || cp /tmp/answer /logs/verifier/reward.txt",
    }
    result, _ = await trial(task(toml, files))
    assert reward(result) == 1


def test_a_bad_option_is_found_before_any_trial(tmp_path):
    with pytest.raises(ValueError, match="Unknown option 'backnd'"):
        IsolateEnvironment.preflight({"backnd": "gvisor"})
    (tmp_path / "policy.toml").write_text("netwrok = 1")
    with pytest.raises(PolicyError, match="netwrok"):
        IsolateEnvironment.preflight({"policy": str(tmp_path / "policy.toml")})
