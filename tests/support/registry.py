"""A real registry on loopback, over plain HTTP."""

import contextlib
import json
import re
import subprocess
import tempfile
from pathlib import Path

import attrs

from isolate.host import lifeline
from tests.waiting import eventually

from .programs import require


@attrs.frozen
class Registry:
    host: str
    storage: Path

    def push(self, archive, name):
        """Upload an OCI archive as `name`, such as "app:1". Returns the whole reference."""
        reference = f"{self.host}/{name}"
        copy = [require("skopeo"), "copy", "--quiet", "--all", "--dest-tls-verify=false"]
        # skopeo restores owners when it unpacks an archive itself, which only root may do.
        with tempfile.TemporaryDirectory() as layout:
            subprocess.run(["tar", "--no-same-owner", "-xf", archive, "-C", layout], check=True)
            subprocess.run([*copy, f"oci:{layout}", f"docker://{reference}"], check=True)
        return reference

    def blob(self, digest):
        """The file in which the registry keeps a blob or a manifest."""
        digits = digest.removeprefix("sha256:")
        return self.storage / "docker/registry/v2/blobs/sha256" / digits[:2] / digits / "data"


@contextlib.contextmanager
def running():
    program = require("docker-registry")
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="isolate-registry-")))
        settings = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(folder / "storage")}},
            "http": {"addr": "127.0.0.1:0"},
        }
        (folder / "config.yml").write_text(json.dumps(settings))
        log = folder / "log"
        with log.open("wb") as file:
            lifeline.start([program, "serve", str(folder / "config.yml")], cleanup, stderr=file, env={})
        listening = eventually(lambda: re.search(r"listening on (127\.0\.0\.1:\d+)", log.read_text()))
        assert listening, log.read_text()
        yield Registry(listening[1], folder / "storage")
