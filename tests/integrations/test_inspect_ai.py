import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolError, bash, tool
from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxEnvironmentSpec,
    SandboxUserUnsupportedError,
    sandbox,
)
from inspect_ai.util._sandbox.limits import override_max_exec_output_size

from isolate import AsyncSandbox, Limits, Policy, PolicyError
from isolate.integrations.inspect_ai import IsolateConfig, IsolateSandboxEnvironment


@tool
def write():
    async def execute(path: str):
        """Write a file.

        Args:
            path: Where.
        """
        await sandbox().write_file(path, "text")
        return "written"

    return execute


@tool
def destroy():
    async def execute():
        """Destroy the sandbox."""
        await sandbox().as_type(IsolateSandboxEnvironment).sandbox.close()
        return "destroyed"

    return execute


@tool
def whoami():
    async def execute():
        """Name the user, by way of the server that Inspect puts in the sandbox."""
        return (await sandbox().exec_remote(["whoami"], stream=False)).stdout

    return execute


def run(spec, tools, calls, logs):
    outputs = [ModelOutput.for_tool_call("mockllm", *call) for call in calls]
    outputs.append(ModelOutput.from_content("mockllm", "Done."))
    for output in outputs:
        output.usage = ModelUsage()
    task = Task([Sample("Go.")], solver=[use_tools(tools), generate()], sandbox=spec)
    [log] = eval(task, model=get_model("mockllm/model", custom_outputs=outputs), log_dir=str(logs))
    assert log.status == "success", log.error.traceback
    assert log.samples[0].output.completion == "Done."
    return log, [message for message in log.samples[0].messages if message.role == "tool"]


def test_each_failure_is_a_tool_error_and_the_sample_goes_on(backend, tmp_path):
    expected = [
        (("bash", {"command": 7}), "parsing"),
        (("bash", {"command": "echo \0"}), "unknown"),
        (("bash", {"command": "seq 100000"}), "limit"),
        (("bash", {"command": "sleep 600"}), "timeout"),
        (("write", {"path": "/usr/new"}), "permission"),
        (("write", {"path": "/etc/passwd/new"}), "file_not_found"),
        (("write", {"path": "x" * 5000}), "unknown"),
        (("write", {"path": ""}), "unknown"),
        (("write", {"path": "fine"}), None),
        (("destroy", {}), None),
        (("bash", {"command": "true"}), "sandbox_unavailable"),
        (("write", {"path": "fine"}), "sandbox_unavailable"),
    ]
    policy = Policy(env={"KEY": "not-for-the-log"}, limits=Limits(output=10_000))
    spec = SandboxEnvironmentSpec("isolate", IsolateConfig(backend=backend, policy=policy))
    log, results = run(spec, [bash(timeout=4), write(), destroy()], [call for call, _ in expected], tmp_path)
    assert [result.error and result.error.type for result in results] == [kind for _, kind in expected]
    assert "limits.output" in results[2].error.message
    assert "not-for-the-log" not in read_eval_log(log.location).model_dump_json()


def test_the_config_may_be_a_policy_file(tmp_path):
    (tmp_path / "policy.toml").write_text("env = { NAME = 'from the file' }")
    spec = "isolate", str(tmp_path / "policy.toml")
    _, [result] = run(spec, [bash()], [("bash", {"command": "echo $NAME"})], tmp_path)
    assert result.text == "from the file\n"


@pytest.mark.anyio
async def test_a_policy_that_the_log_left_out_is_not_replaced_by_the_default():
    logged = SandboxEnvironmentSpec("isolate", IsolateConfig(policy=Policy())).model_dump_json()
    with pytest.raises(PolicyError, match="policy file"):
        await IsolateSandboxEnvironment.sample_init(
            "", SandboxEnvironmentSpec.model_validate_json(logged).config, {}
        )


@pytest.mark.anyio
async def test_the_default_policy(backend):
    async with AsyncSandbox(backend) as inner:
        environment = IsolateSandboxEnvironment(inner)
        with pytest.raises(SandboxUserUnsupportedError, match="allow_root"):
            await environment.exec(["true"], user="root")
        with pytest.raises(SandboxUserUnsupportedError, match="allow_root"):
            await environment.read_file("/etc/passwd", user="root")

        flood = ["head", "-c", "11M", "/dev/zero"]
        with pytest.raises(OutputLimitExceededError, match="10 MiB"):
            await environment.exec(flood)
        with override_max_exec_output_size(12 * 2**20):
            assert len((await environment.exec(flood)).stdout) == 11 * 2**20


@pytest.mark.anyio
async def test_errors_go_by_what_happened_and_not_by_what_was_printed(backend):
    async with AsyncSandbox(backend, allow_root=True) as inner:
        environment = IsolateSandboxEnvironment(inner)
        await environment.write_file("plain", "true")
        for program in "./plain", "plain", "/tmp":
            with pytest.raises(PermissionError):
                await environment.exec([program], env={"PATH": f"/bin:{inner.workdir}"})
        mimic = await environment.exec(["sh", "-c", "echo 'isolate: sh: Permission denied' >&2; exit 126"])
        assert mimic.returncode == 126
        with pytest.raises(SandboxUserUnsupportedError, match="absent"):
            await environment.read_file("plain", user="absent")
        with pytest.raises(ToolError):
            await environment.read_file("isolate: unknown user" * 20, user="root")


def test_inspects_own_tools_can_be_injected(backend, tmp_path):
    """`exec_remote`, `bash_session`, `text_editor` and the agent bridge all stand on them."""
    spec = SandboxEnvironmentSpec("isolate", IsolateConfig(backend=backend))
    _, [result] = run(spec, [whoami()], [("whoami", {})], tmp_path)
    assert result.text == "sandbox\n"
