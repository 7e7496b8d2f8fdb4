"""A backend for `create_deep_agent`."""

from __future__ import annotations

import errno

from typing_extensions import override

from .. import Sandbox, SandboxError
from ..errors import needs_extra
from ._settings import seconds

with needs_extra("deepagents"):
    from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
    from deepagents.backends.sandbox import BaseSandbox

__all__ = ["IsolateBackend"]

_TIMED_OUT, _CANNOT_START = 124, 126
_FAILURES = (OSError, ValueError, SandboxError)
_FILE_ERRORS: dict[int | None, str] = {
    errno.ENOENT: "file_not_found",
    errno.EISDIR: "is_directory",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EROFS: "permission_denied",
    errno.ENOTDIR: "invalid_path",
    errno.ELOOP: "invalid_path",
    errno.ENAMETOOLONG: "invalid_path",
}


class IsolateBackend(BaseSandbox):
    """Runs the agent's commands and file tools in `sandbox`, which stays the caller's to close."""

    def __init__(self, sandbox: Sandbox) -> None:
        if not isinstance(sandbox, Sandbox):
            raise TypeError(f"IsolateBackend takes an isolate.Sandbox, not {type(sandbox).__name__}")
        self.sandbox = sandbox

    @property
    @override
    def id(self) -> str:
        return self.sandbox.id

    @override
    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """A failure is a response too, since an exception would end the agent's run."""
        try:
            result = self.sandbox.shell(command, timeout=seconds(self.sandbox.policy, timeout))
        except _FAILURES as error:
            return ExecuteResponse(f"Error: {error}", _CANNOT_START)
        output = result.stdout
        hint = "" if result.ok else result.hint  # the file tools parse what succeeds
        for part in filter(None, (result.stderr, hint and f"[{hint}]")):
            output += part if output[-1:] in ("", "\n") else f"\n{part}"
        exit_code = _TIMED_OUT if result.reason == "timeout" else result.exit_code
        return ExecuteResponse(output, exit_code, result.truncated)

    @override
    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    @override
    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            self.sandbox.files.write_bytes(_absolute(path), content)
        except _FAILURES as error:
            return FileUploadResponse(path, _file_error(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path, self.sandbox.files.read_bytes(_absolute(path)))
        except _FAILURES as error:
            return FileDownloadResponse(path, error=_file_error(error))


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(f"{path!r} is not absolute")
    return path


def _file_error(error: Exception) -> str:
    if isinstance(error, OSError):
        return _FILE_ERRORS.get(error.errno, str(error))
    return "invalid_path" if isinstance(error, ValueError) else str(error)
