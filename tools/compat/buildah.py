"""Rootless buildah, as the peer of `isolate.build`.

It comes from conda-forge, since Debian 12's has no heredocs.
"""

import contextlib
import json
import subprocess

from tests.support import engines, images
from tools.runner import conda


def program():
    return conda.environment("buildah", "buildah=1.43", "netavark") / "bin/buildah"


@contextlib.contextmanager
def with_images(**bases):
    """Yield a function that runs buildah in a new home, where each name stands for a test image."""
    path = program()
    with engines.home() as home:
        # It looks for netavark even when it has no network to set up.
        helpers = [str(found.parent) for found in path.parent.parent.rglob("netavark")]
        with open(home.env["CONTAINERS_CONF"], "a") as settings:
            settings.write(f"helper_binaries_dir = {json.dumps(helpers)}\n")
        env = {**home.env, "TMPDIR": str(home.path)}

        def buildah(*arguments):
            argv = home.command(path, "--storage-driver=overlay", *arguments)
            done = subprocess.run(argv, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout.strip()

        for name, image in bases.items():
            pulled = buildah("pull", "--quiet", f"oci-archive:{images.archive(image)}")
            buildah("tag", pulled, f"localhost/{name}")
        buildah.home = home.path
        yield buildah


def build(buildah, context, *flags):
    """In Docker's format, which alone has SHELL, HEALTHCHECK and ONBUILD. Returns the image's id."""
    common = (
        "--quiet",
        "--layers",
        "--format=docker",
        "--pull=never",
        "--identity-label=false",
        "--network=none",
    )
    return buildah("build", *common, *flags, context).splitlines()[-1]
