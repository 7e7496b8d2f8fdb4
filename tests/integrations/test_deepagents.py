import pytest

from examples.deep_agent import tool_results
from isolate import AsyncSandbox, Limits
from isolate.integrations.deepagents import IsolateBackend


def test_each_failure_reaches_the_model_and_the_run_goes_on(make):
    expected = [
        (("execute", {"command": ["ls"]}), "valid string"),
        (("execute", {"command": "true", "timeout": 0}), "Error: timeout"),
        (("execute", {"command": "seq 100000"}), "truncated"),
        (("execute", {"command": "sleep 600", "timeout": 1}), "exit code 124"),
        (("execute", {"command": "printf out; ls /absent"}), "out\nls: "),
        (("execute", {"command": "touch /usr/absent"}), "can write in"),
        (("write_file", {"file_path": "/usr/new", "content": ""}), "permission_denied"),
        (("execute", {"command": "echo fine"}), "fine"),
    ]
    sandbox = make(limits=Limits(output=10_000))
    for (_, words), text in zip(
        expected, tool_results(sandbox, *(call for call, _ in expected)), strict=True
    ):
        assert words in text

    sandbox.close()
    calls = ("execute", {"command": "true"}), ("read_file", {"file_path": "/etc/passwd"})
    assert ["is closed" in text for text in tool_results(sandbox, *calls)] == [True, True]


def test_one_bad_file_spares_the_rest(sb, here):
    backend = IsolateBackend(sb)
    paths = [f"{here}/a\0", f"{here}/file", f"{here}/file/child", here]
    errors = ["invalid_path", None, "invalid_path", "is_directory"]
    assert [each.error for each in backend.upload_files([(path, b"x") for path in paths])] == errors
    assert [each.error for each in backend.download_files(paths)] == errors
    sb.files.write_text(f"{here}/private", "")
    sb.exec(["chmod", "0", f"{here}/private"])
    assert backend.download_files([f"{here}/private"])[0].error == "permission_denied"


def test_an_async_sandbox_is_refused():
    with pytest.raises(TypeError, match="not AsyncSandbox"):
        IsolateBackend(AsyncSandbox())
