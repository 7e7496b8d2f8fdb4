"""What can be said of deploy/ without helm or a cluster."""

import json
import subprocess
import sys
import tomllib

import attrs
import pytest
import yaml

import isolate
from isolate.service.core.narrowing import NamedPolicy
from tests.host import CHECKOUT
from tests.kubernetes.chart import CHART


@pytest.mark.parametrize("stage", ["server", "firecracker"])
def test_the_audit_of_the_servers_image_is_clean(stage):
    command = [sys.executable, "-m", "isolate", "audit", "deploy/Dockerfile", "--stage", stage]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_charts_schema_has_every_setting_of_a_policy():
    def settings(*kinds):
        return {field.alias for kind in kinds for field in attrs.fields(kind)}

    known = json.loads((CHART / "values.schema.json").read_text())["definitions"]["policy"]["properties"]
    assert known.keys() == settings(isolate.Policy, NamedPolicy) - {"policy"}
    assert known["limits"]["properties"].keys() == settings(isolate.Limits)


def test_the_chart_has_the_packages_version():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["version"]
