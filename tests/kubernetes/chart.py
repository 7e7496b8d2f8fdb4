"""The Helm chart, rendered or installed with a test's values."""

import json
import subprocess

import yaml

from tests.host import CHECKOUT
from tests.kubernetes.cluster import programs

CHART = CHECKOUT / "deploy/chart"
PRESETS = ("landlock", "process", "gvisor", "firecracker")
REQUIRED = {"image": "localhost/isolate:test", "behindProxy": True}
NAME = "isolate"


def template(*flags, **values):
    command = [programs() / "helm", "template", NAME, CHART, "--values=-", *flags]
    return subprocess.run(command, input=yaml.dump(REQUIRED | values), capture_output=True, text=True, env={})


def rendered(**values):
    """Its objects, by kind."""
    done = template(**values)
    assert not done.returncode, done.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(done.stdout) if each}


def install(cluster, namespace, **values):
    """Or upgrade."""
    arguments = ["upgrade", "--install", NAME, CHART, f"--namespace={namespace}", "--values=-"]
    return cluster.run("helm", *arguments, input=yaml.dump(REQUIRED | values))


def get(cluster, namespace, kind, name=NAME):
    return json.loads(cluster.run("kubectl", "get", kind, name, f"--namespace={namespace}", "-ojson").stdout)
