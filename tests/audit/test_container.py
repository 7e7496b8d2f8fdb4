import contextlib

import attrs
import pytest

from isolate.audit import container
from isolate.host.engine import connect
from tests.support import archives, engines, images

# These depend on the host that the engine runs on.
OF_THE_HOST = ("Engine.SecurityOptions", "HostConfig.CgroupnsMode")


@pytest.fixture(scope="module", params=engines.KINDS)
def engine(request):
    with engines.running(request.param) as running:
        running.load(images.archive("busybox", "docker"), "localhost/busybox:1")
        yield running


@pytest.fixture
def api(audit, engine, monkeypatch):
    monkeypatch.setenv("ISOLATE_ENGINE", engine.url)
    with engine.client() as api:
        yield api
        for item in api.containers(all=True):
            if item["State"] == "running":
                api.kill(item["Id"])
                api.wait(item["Id"])
            api.remove_container(item["Id"])


def create(api, user="1000", **settings):
    """Only containers with no loose setting are ever started."""
    config = api.create_host_config(**{"network_mode": "none", **settings})
    return api.create_container("localhost/busybox:1", ["sleep", "60"], user=user, host_config=config)["Id"]


def found(audit, name):
    return [item for item in audit.found(name, without=["limit"]) if not item.endswith(OF_THE_HOST)]


def test_a_running_container(audit, api):
    name = create(api, user=None)
    api.start(name)
    api.rename(name, "web")
    report = audit.report(name[:12])
    assert (report["kind"], report["target"]) == ("container", "container web")
    assert "not running" not in str(report["notes"])
    places = {(item["rule"], item["place"]["field"]) for item in report["findings"]}
    assert {
        ("root", "Config.User"),
        ("limit", "HostConfig.Memory"),
        ("limit", "HostConfig.NanoCpus"),
    } <= places


def test_a_tight_container(audit, api):
    assert found(audit, create(api, cap_drop=["ALL"], cap_add=["CHOWN"], binds=["data:/data"])) == []


def test_a_privileged_container(audit, api):
    assert found(audit, create(api, privileged=True)) == ["privileged HostConfig.Privileged"]


def test_a_loose_container(audit, api, engine):
    api.create_volume("disguised", driver_opts={"type": "none", "o": "bind", "device": "/sys"})
    name = create(
        api,
        cap_add=["SYS_ADMIN"],
        pid_mode="host",
        network_mode="host",
        security_opt=["seccomp=unconfined", "apparmor=unconfined", "label=disable"],
        binds=[f"{engine.socket}:/socket:ro", "/proc:/host:ro", "disguised:/volume"],
    )
    assert found(audit, name) == [
        "capability HostConfig.CapAdd",
        "engine-socket Mounts[/socket]",
        "host-namespace HostConfig.NetworkMode",
        "host-namespace HostConfig.PidMode",
        "host-path Mounts[/host]",
        "host-path Mounts[/volume]",
        "mac HostConfig.SecurityOpt",
        "mac HostConfig.SecurityOpt",
        "seccomp HostConfig.SecurityOpt",
    ]


def test_a_user_is_judged_by_its_id(audit, api, engine, tmp_path):
    layer = archives.tar(archives.file("etc/passwd", b"app:x:5:5::/:/x\ntoor:x:0:0::/:/x\n"))
    image = engine.load(
        archives.write(tmp_path / "image.tar", archives.docker_files([layer])), "localhost/u:1"
    )
    config = api.create_host_config(network_mode="none")
    for user, expected in ("app", []), ("toor:5", ["root Config.User"]):
        assert (
            found(audit, api.create_container(image, ["x"], user=user, host_config=config)["Id"]) == expected
        )


def test_what_depends_on_the_engines_host(audit, api, engine, monkeypatch):
    name = create(api, mem_limit="64m", nano_cpus=10**9, pids_limit=20)

    def rules_where(**info):
        """The container is real. No one machine has each kind of host to put under it."""
        monkeypatch.setattr(container, "connect", lambda _: attrs.evolve(real, info=real.info | info))
        return [item.split()[0] for item in audit.found(name, without=["host-namespace"])]

    with contextlib.ExitStack() as cleanup:
        real = connect(cleanup)
        assert rules_where(CgroupDriver="none", SecurityOptions=[]) == [*["limit"] * 3, "mac", "seccomp"]
        assert "not running" in str(audit.report(name)["notes"])
        if engine.kind == "docker":  # Podman forgets a limit that it cannot enforce.
            able = dict.fromkeys(["MemoryLimit", "CpuCfsQuota", "PidsLimit"], True)
            options = ["name=seccomp,profile=builtin", "name=apparmor"]
            assert (
                rules_where(CgroupDriver="systemd", CgroupVersion="2", SecurityOptions=options, **able) == []
            )


def test_an_unknown_container(audit, api):
    assert "has no such container" in audit.error("absent")
