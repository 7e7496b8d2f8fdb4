import json

import pytest

from isolate import Mount, PolicyError, Sandbox
from tests.cli.command import isolate
from tests.support import images


def test_a_registry_image_is_pulled_run_listed_and_kept_while_in_use(registry):
    reference = registry.push(images.archive("busybox"), "tools:1")
    assert isolate("exec", "--image", reference, "echo", "pulled").stdout == b"pulled\n"
    with Sandbox("process", image=reference):
        isolate("images", "prune", check=True)
        (listed,) = json.loads(isolate("images", "list", "--json").stdout)
        assert listed["references"] == [reference]
    isolate("images", "prune", check=True)
    assert json.loads(isolate("images", "list", "--json").stdout) == []


def test_a_target_behind_one_of_the_images_links_is_refused(tmp_path):
    (tmp_path / "root/usr/bin").mkdir(parents=True)
    (tmp_path / "root/bin").symlink_to("usr/bin")
    sandbox = Sandbox("process", image=tmp_path / "root", mounts=[Mount(tmp_path / "root/usr", "/bin/tools")])
    with pytest.raises(PolicyError, match="/bin is a link in the image"), sandbox:
        pass
