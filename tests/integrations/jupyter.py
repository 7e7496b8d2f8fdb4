"""Jupyter with directories of the test's own, and a small client for its kernels."""

import contextlib
import subprocess
import sys

import pytest
from jupyter_client.manager import start_new_kernel

PATIENCE = 90


@contextlib.contextmanager
def own_directories(root):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
            (root / name).mkdir()
            patch.setenv(name, str(root / name))
        patch.setenv("ISOLATE_ENGINE", "none")
        yield root


def install_kernel(*flags, cwd=None):
    argv = [sys.executable, "-m", "isolate", "kernel", "install", *flags]
    return subprocess.run(argv, capture_output=True, text=True, cwd=cwd)


class Kernel:
    def __init__(self, name, **options):
        self.manager, self.client = start_new_kernel(PATIENCE, name, **options)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel()

    def run(self, code, on_output=None, **options):
        """The reply's content, and the outputs as (type, content)."""
        outputs = []

        def keep(message):
            if message["msg_type"] not in ("status", "execute_input"):
                outputs.append((message["msg_type"], message["content"]))
                if on_output:
                    on_output(message["content"])

        options = {"timeout": PATIENCE, "stop_on_error": False, **options}
        return self.client.execute_interactive(code, output_hook=keep, **options)["content"], outputs

    def text(self, code, status="ok", **options):
        """All that the cell showed, as text."""
        reply, outputs = self.run(code, **options)
        assert reply["status"] == status, outputs
        return "".join(
            content.get("text") or "\n".join(content.get("traceback", ())) or content["data"]["text/plain"]
            for _, content in outputs
        )

    def interrupt_at(self, word):
        return lambda content: word in content.get("text", "") and self.manager.interrupt_kernel()
