"""What a Compose file comes to, or is refused for. Nothing is started."""

import asyncio
import io
import socket
import textwrap
import types
import warnings
from contextlib import ExitStack

import pytest

from isolate import Compose, ComposeError, Limits, Mount, Network, PolicyError, Secret
from isolate.compose import images, keys
from isolate.compose.volumes import Volumes
from isolate.formats.compose.keys import SERVICE_KEYS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/canary.env").write_text("CANARY=1\n")
    (tmp_path / "outside/compose.yaml").write_text("services: {other: {image: other}}\n")
    (tmp_path / "outside/Dockerfile").write_text("FROM scratch\n")
    (tmp_path / "project/Dockerfile").write_text("FROM scratch\n")
    (tmp_path / "project/link").symlink_to(tmp_path / "outside")
    return tmp_path / "project"


@pytest.fixture
def read(project):
    """`lines` are the service's, from line 4 on. `rest` follows at the top level."""

    def read(lines="", rest="", **arguments):
        service = textwrap.indent(textwrap.dedent(lines).strip(), "    ")
        (project / "compose.yaml").write_text(f"services:\n  a:\n    image: app\n{service}\n{rest}\n")
        return services(Compose(project / "compose.yaml", **arguments))["a"]

    return read


def services(stack):
    return stack._core.project.services


@pytest.mark.parametrize(
    "line",
    [
        "privileged: true",
        "privileged: Yes",
        "use_api_socket: true",
        "pid: host",
        "ipc: host",
        "uts: host",
        "userns_mode: host",
        "cgroup: host",
        "network_mode: host",
        "network_mode: container:other",
        "cap_add: [SYS_ADMIN]",
        "cap_add: [sys_ptrace]",
        "cap_drop: [ALL]",
        "security_opt: [seccomp=unconfined]",
        "security_opt: [no-new-privileges]",
        "devices: [/dev/null]",
        "gpus: all",
        "deploy: {resources: {reservations: {devices: [{capabilities: [gpu]}]}}}",
        "deploy: {replicas: 2}",
        "deploy: {placement: {constraints: [x]}}",
        "extra_hosts: ['host.docker.internal:host-gateway']",
        "extra_hosts: ['a b:1.2.3.4']",
        'extra_hosts: ["a:1.2.3.4\\n5.6.7.8 b"]',
        "platform: linux/s390x",
        "runtime: nvidia",
        "read_only: true",
        "ulimits: {nofile: 5}",
        "networks: [undefined]",
        "networks: {default: {ipv4_address: 10.0.0.2}}",
        "volumes: [undefined:/data]",
        "volumes: [./missing:/data:ro]",
        "volumes: ['.:/proc/x']",
        "volumes: ['.:relative']",
        "volumes: ['.:/data:rshared']",
        "volumes: ['C:\\data:/data']",
        "volumes: [{type: image, source: x, target: /x}]",
        "secrets: [undefined]",
        "depends_on: [undefined]",
        "depends_on: [a]",
        "healthcheck: {test: [curl, localhost]}",
        "healthcheck: {interval: 5}",
        "healthcheck: {retires: 5}",
        "mem_limit: lots",
        "mem_limit: 1k",
        "cpus: nan",
        "command: echo 'open",
        "restart: sometimes",
        "stop_signal: SIGNOPE",
        "working_dir: relative",
        "hostname: two words",
        "build: {privileged: true}",
        "build: {network: host}",
        "build: {dockerfile: Missing}",
        "pull_policy: weekly",
        "imgae: x",
    ],
)
def test_a_refusal_names_the_file_the_line_and_the_key(read, line):
    with pytest.raises(ComposeError, match=rf"compose\.yaml:4: {line.partition(':')[0]}\b") as refusal:
        read(line)
    assert isinstance(refusal.value, PolicyError)


def test_every_key_that_is_not_read_is_refused_or_warned_of(read):
    assert keys.ACCEPTED <= SERVICE_KEYS
    for key in SERVICE_KEYS - keys.ACCEPTED:
        with pytest.raises((ComposeError, UserWarning), match=r"compose\.yaml:4: "):
            read(f"{key}: ['ALL']" if key == "cap_drop" else f"{key}: 'true'")


def test_all_refused_keys_are_told_at_once(read):
    with pytest.raises(ComposeError, match=r":4: privileged.*\n.*:5: pid"):
        read("privileged: true\npid: host")


@pytest.mark.parametrize(
    "rest",
    [
        "networks: {default: {external: true}}",
        "networks: {default: {driver: host}}",
        "networks: {default: {ipam: {config: [{subnet: 10.0.0.0/8}]}}}",
        "volumes: {v: {external: true}}",
        "volumes: {v: {driver_opts: {type: none, o: bind, device: /}}}",
    ],
)
def test_a_network_or_volume_of_the_hosts_is_refused(read, rest):
    with pytest.raises(ComposeError, match=rf":5: {rest.partition(':')[0]}\."):
        read("volumes: [v:/v]" if rest.startswith("volumes") else "init: true", rest)


@pytest.mark.parametrize("way", ["../outside", "./link"])
@pytest.mark.parametrize(
    ("lines", "rest"),
    [
        ("volumes: [WAY:/data:ro]", ""),
        ("volumes: [{type: bind, source: WAY, target: /data, read_only: true}]", ""),
        ("env_file: WAY/canary.env", ""),
        ("build: WAY", ""),
        ("build: {dockerfile: WAY/Dockerfile}", ""),
        ("build: {additional_contexts: {more: WAY}}", ""),
        ("build: {secrets: [s]}", "secrets: {s: {file: WAY/canary.env}}"),
        ("secrets: [s]", "secrets: {s: {file: WAY/canary.env}}"),
        ("configs: [c]", "configs: {c: {file: WAY/canary.env}}"),
        ("extends: {file: WAY/compose.yaml, service: other}", ""),
        ("", "include: [WAY/compose.yaml]"),
        ("", "  b: {image: WAY/canary.env}"),
    ],
)
def test_nothing_outside_the_project_is_read_unless_it_is_granted(read, project, way, lines, rest):
    lines, rest = lines.replace("WAY", way), rest.replace("WAY", way)
    with pytest.raises(ComposeError, match="lies outside the project"):
        read(lines, rest)
    assert read(lines, rest, readable=[project.parent / "outside"])


@pytest.mark.parametrize("name", [".env", "compose.override.yaml", "compose.yaml"])
def test_a_file_that_is_found_by_its_name_may_not_be_a_link_out(read, project, name):
    read()
    (project / name).unlink(missing_ok=True)
    (project / name).symlink_to(
        project.parent / "outside" / ("canary.env" if name == ".env" else "compose.yaml")
    )
    with pytest.raises(ComposeError, match="by a link"):
        Compose(project)


@pytest.mark.parametrize("lines", ["volumes: [./detour:/m]", "build: detour"])
def test_a_loop_of_links_hides_no_way_out(read, project, lines):
    (project / "loop").symlink_to("loop")
    (project / "detour").symlink_to("loop/../link")
    with pytest.raises(ComposeError, match="cannot be followed"):
        read(lines)


def test_the_engines_socket_is_refused(read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path is short
    with socket.socket(socket.AF_UNIX) as canary:
        canary.bind("docker.sock")
        for grants in {}, {"readable": [tmp_path]}, {"mounts": [Mount(tmp_path, "/all", "rw")]}:
            with pytest.raises(ComposeError, match=r":4: volumes: .*docker\.sock (is a socket|may only)"):
                read(f"volumes: ['{tmp_path}/docker.sock:/var/run/docker.sock']", **grants)


def test_a_granted_mount_may_be_bound_no_further_than_it_was_granted(read, project):
    outside = project.parent / "outside"
    [mount] = read(
        "volumes: [../outside:/data]", mounts=[Mount(outside, mode="rw", exclude=["*.env"])]
    ).mounts
    assert mount == Mount(outside, "/data", "rw", exclude=["*.env"])
    with pytest.warns(UserWarning, match="read-only, as it was granted"):
        [mount] = read("volumes: [../outside/Dockerfile:/data]", mounts=[Mount(outside)]).mounts
    assert mount.mode == "ro"
    with pytest.raises(ComposeError, match="only as a whole"):
        read("volumes: [../outside/canary.env:/data]", mounts=[Mount(outside, exclude=["*.env"])])


def test_only_the_projects_own_folder_is_writable_and_not_its_repository(read, project):
    (project / ".git/hooks").mkdir(parents=True)
    assert read("volumes: [.:/app]").mounts == (Mount(project, "/app", "rw", readonly=[".git"]),)
    with pytest.raises(ComposeError, match="may only be read"):
        read("volumes: [./.git/hooks:/app]")
    with pytest.raises(ComposeError, match="may only be read"):
        read("volumes: [.:/app]", write_project=False)
    with pytest.raises(ComposeError, match="may only be read"):
        read("volumes: [./link:/app]", readable=[project.parent])


def test_the_callers_environment_is_not_read(read, monkeypatch):
    monkeypatch.setenv("CANARY", "secret")
    with pytest.warns(UserWarning, match=r":4: CANARY is not set.*variables="):
        env = read("environment: [CANARY, 'COPY=<${CANARY}>']").policy.env
    assert env == {"HOSTNAME": "a", "COPY": "<>"}
    assert read("environment: [CANARY]", variables={"CANARY": "given"}).policy.env["CANARY"] == "given"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("$SET/${SET}", "v/v"),
        ("$$SET $1 $(x) {a} $", "$SET $1 $(x) {a} $"),
        ("${EMPTY:-d}|${EMPTY-d}|${UNSET-d}", "d||d"),
        ("${EMPTY:+d}|${EMPTY+d}|${UNSET+d}", "|d|"),
        ("${UNSET:-${SET}{1}}", "v{1}"),
        ("${SET:-${UNSET:?never}}${EMPTY?}", "v"),
        ("$DOLLAR $FROM_FILE", "$SET v-2"),
    ],
)
def test_variables(read, project, text, value):
    (project / ".env").write_text("SET=outranked\nFROM_FILE=${SET}-2\n")
    variables = {"SET": "v", "EMPTY": "", "DOLLAR": "$SET"}
    assert read(f"environment: {{A: '{text}'}}", variables=variables).policy.env["A"] == value


@pytest.mark.parametrize("text", ["${UNSET:?why}", "${OPEN", "${A:-open", "${A/b/c}", "${A:-" * 500])
def test_a_variable_that_cannot_be_filled_in_is_refused(read, text):
    with pytest.raises(ComposeError, match=r"compose\.yaml:4: "):
        read(f"command: ['{text}']")


def test_variables_that_double_each_other_are_refused(read, project):
    (project / ".env").write_text("A=xx\n" + "A=$A$A\n" * 60)
    with pytest.raises(ComposeError, match="over 128 KiB"):
        read()


def test_the_files_limits_replace_the_defaults_but_not_the_callers(read):
    lines = "mem_limit: 16gb\ncpus: 0.5\npids_limit: 2000\nshm_size: 2g"
    assert read(lines).policy.limits == Limits(memory="16GiB", cpus=0.5, processes=2000, disk="2GiB")
    with pytest.warns(UserWarning, match=r"mem_limit: This is more than limits\.memory"):
        limits = read(lines, limits=Limits(memory="1GiB", cpus=4)).policy.limits
    assert (limits.memory, limits.cpus) == (2**30, 0.5)
    assert read("deploy: {resources: {limits: {memory: 3G, cpus: '8'}}}").policy.limits.memory == 3 * 2**30
    with pytest.warns(UserWarning, match="cannot lift"):
        assert read("pids_limit: -1").policy.limits.processes == Limits().processes


def test_only_a_service_on_an_open_network_gets_the_callers(read):
    network, internal = Network(allow=["example.test"]), "networks: {default: {internal: true}, open: }"
    assert read(network=network).policy.network == network
    assert read("networks: [default, open]", internal, network=network).policy.network == network
    assert not read("", internal, network=network).policy.network.allow
    assert not read("network_mode: none", services={"a": {"network": network}}).policy.network.allow


def test_overrides_merge_as_compose_does(read):
    lines = (
        "environment: [A=1, build=2]\ncommand: [old]\nhealthcheck: {test: x, retries: 5}\nprivileged: true"
    )
    over = {
        "environment": {"build": 3, "C": True},
        "command": "new 'a b'",
        "healthcheck": {"timeout": "1m30s"},
    }
    service = read(
        lines, overrides=[{"services": {"a": {**over, "privileged": False}}}], env={"A": "caller's"}
    )
    assert service.policy.env == {"HOSTNAME": "a", "A": "caller's", "build": "3", "C": "true"}
    assert service.command.argv({"Entrypoint": ["run"], "Cmd": ["own"]}) == ("run", "new", "a b")
    assert service.health == {"test": ("CMD-SHELL", "x"), "retries": 5, "timeout": 90}
    assert read("entrypoint: []").command.argv({"Entrypoint": ["run"], "Cmd": ["own"]}) == ()


def test_an_included_file_has_its_own_folder_and_profiles_choose_services(project):
    (project / "db").mkdir()
    (project / "db/.env").write_text("NAME=included\n")
    (project / "db/compose.yaml").write_text("services: {db: {image: $NAME, volumes: ['.:/x:ro']}}")
    tool = {"image": "tool", "profiles": ["tools"], "x-note": [1]}
    content = {"include": ["db/compose.yaml"], "services": {"tool": tool}}
    assert list(Compose(content, directory=project)) == ["db"]
    stack = Compose(content, directory=project, profiles=["tools"])
    assert stack.extensions("tool") == {"x-note": ["1"]}
    db = services(stack)["db"]
    assert (db.source.reference, db.mounts[0].source, db.peers) == (
        "included:latest",
        project / "db",
        {"tool": "tool"},
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(project, encoding):
    text = "services:\n a:\n  image: app\n  env_file: .\\a.env\n  command:\n  - |\n   é\n   b\n"
    for name, content in ("compose.yaml", text), ("a.env", "A=é\nB='x y'\n"):
        with io.TextIOWrapper(open(project / name, "wb"), encoding, newline="\r\n") as file:
            file.write(content)
    service = services(Compose(project))["a"]
    assert service.command.arguments == ("é\nb\n",)
    assert service.policy.env == {"HOSTNAME": "a", "A": "é", "B": "x y"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"netwrok": None}, "Did you mean 'network'"),
        ({"as_built": False}, "always runs"),
        ({"services": {"b": {}}}, "has no service 'b'"),
        ({"services": {"a": {"bakend": "gvisor"}}}, "Did you mean 'backend'"),
        ({"services": ["a"]}, "write it like"),
        ({"overrides": "more.yaml"}, "expected a list"),
        ({"overrides": [{"services": {"a": {"image": object()}}}]}, "not object"),
        ({"overrides": [{"services": {f"s{n}": {"image": "x"} for n in range(64)}}]}, "from 1 to 64"),
    ],
)
def test_bad_arguments(read, arguments, message):
    with pytest.raises(PolicyError, match=message):
        read(**arguments)


def test_what_has_less_effect_than_with_an_engine_is_told(read):
    with warnings.catch_warnings(record=True, action="always") as told:
        service = read("ports: ['80:80']\ncap_add: [SYS_PTRACE]\ninit: true\nexpose: [80]", syscalls="debug")
    assert [str(each.message).split(": ")[1] for each in told] == ["ports", "cap_add"]
    assert {each.filename for each in told} == {__file__}
    assert service.policy.syscalls == "debug"


@pytest.mark.parametrize(
    ("granted", "reachable", "allowed"),
    [
        (["*:*"], ["a.test:*", "*.b.test"], ("a.test:*", "*.b.test")),
        (["a.test", "c.b.test:22", "d.test"], ["a.test:*", "*.b.test:*"], ("a.test", "c.b.test:22")),
        (["*.b.test"], ["b.test:*", "c.b.test:443", "d.b.test:22"], ("c.b.test:443",)),
        (["*:*"], ["127.0.0.1:*", "10.0.0.0/8:*"], ()),
        (["10.0.0.0/24:80"], ["10.0.0.0/8:*"], ("10.0.0.0/24:80",)),
        (["*:*"], [], ()),
        ([], ["a.test:*"], ()),
    ],
)
def test_reachable_narrows_a_services_network_but_not_its_builds(read, granted, reachable, allowed):
    service = read(network=Network(granted), reachable=reachable)
    assert service.policy.network.allow == allowed
    assert service.grant.policy.network.allow == tuple(granted)
    assert service.lacks_network == bool(reachable and (not allowed or "b.test:*" in reachable))


def test_a_secret_keeps_only_the_hosts_that_are_reachable(read):
    secrets = [Secret("A", "value", ["a.test", "b.test"]), Secret("B", "value", ["b.test"])]
    service = read(network=Network(["*"]), secrets=secrets, reachable=["a.test:*"])
    assert service.policy.secrets == (Secret("A", "value", ["a.test"]),)


def test_a_services_storage_is_held_to_the_callers(read):
    assert read("storage_opt: {size: 5G}").policy.limits.disk == 5 << 30
    with pytest.warns(UserWarning, match="more than limits.disk"):
        assert read("storage_opt: {size: 5G}", limits=Limits(disk="2GiB")).policy.limits.disk == 2 << 30


@pytest.mark.parametrize(
    "rest",
    [
        "  b: {image: b, command: [&x 'x$BIG'" + ", *x" * 1000 + "]}",
        "  b: {image: b, command: [&x " + "x" * 100_000 + ", *x" * 1000 + "]}",
        "  b: {image: b, env_file: [&x {path: comment.env, format: raw}" + ", *x" * 1000 + "]}",
        "  b: {image: b, env_file: copies.env}",
        "".join(f"  s{n}: {{extends: s{n + 1}}}\n" for n in range(1500)) + "  s1500: {image: b}",
    ],
    ids=["variables", "aliases", "files", "lines", "extends"],
)
def test_a_small_project_cannot_stand_for_a_huge_one(read, project, rest):
    (project / ".env").write_text(f"BIG={'x' * 100_000}\n")
    (project / "comment.env").write_text("#" * 100_000)
    (project / "copies.env").write_text("".join(f"A{n}=x$BIG\n" for n in range(1000)))
    with pytest.raises(ComposeError, match=r"over 32 MiB|too deeply"):
        read(rest=rest)


def test_an_images_name_means_the_same_however_it_is_spelled(project, monkeypatch):
    async def obtain(source, options):
        return type(source).__name__

    monkeypatch.setattr(images.Build, "obtain", obtain)
    monkeypatch.setattr(images.Pull, "obtain", obtain)
    monkeypatch.setattr("isolate.compose.stack.resolve_whole", lambda *_: None)
    monkeypatch.chdir(project)
    (project / "redis").mkdir()
    named = {"a": {"image": "app", "build": "."}, "b": {"image": "app:latest"}, "c": {"image": "redis"}}
    references = asyncio.run(Compose({"services": named})._core._images())
    assert references == {"a": "Build", "b": "Build", "c": "Pull"}


def test_a_bind_does_not_uncover_what_the_caller_has_mounted_over(read, project):
    outside = project.parent / "outside"
    (outside / "tests").mkdir()
    mounts = [Mount(outside, "/repo", "rw"), Mount(outside / "tests", "/repo/tests")]
    with pytest.raises(ComposeError, match="/repo/tests is mounted over a part"):
        read("volumes: [../outside:/again]", mounts=mounts)
    beside, within = read(
        "volumes: [../outside/Dockerfile:/f, '../outside/tests:/t:ro']", mounts=mounts
    ).mounts
    assert (beside.mode, within.mode) == ("rw", "ro")


def prepare(service, image_root):
    with ExitStack() as cleanup:
        Volumes([service], cleanup).prepare(service, types.SimpleNamespace(root=image_root))


def test_no_mount_point_is_made_where_the_service_may_not_write(read, project, tmp_path):
    for name in ".git", "docs":
        (project / name).mkdir()
    binds = ".:/app, './docs:/app/docs:ro', /app/.git/index.lock, /app/docs/new, /app/node_modules"
    prepare(read(f"volumes: [{binds}]"), tmp_path / "image")
    assert (project / "node_modules").is_dir()
    assert not [*(project / ".git").iterdir(), *(project / "docs").iterdir()]


def test_a_folder_that_has_become_a_link_out_is_neither_bound_nor_built(read, project, tmp_path):
    (project / "sub").mkdir()
    service = read("volumes: [./sub:/sub]\nbuild: {context: sub, dockerfile_inline: FROM scratch}")
    (project / "sub").rmdir()
    (project / "sub").symlink_to(tmp_path / "outside")
    with pytest.raises(ComposeError, match="replaced by a link"):
        prepare(service, tmp_path / "image")
    with pytest.raises(ComposeError, match="replaced by a link"):
        asyncio.run(service.source.obtain({}))


@pytest.mark.parametrize("choice", ["count: 1", "device_ids: ['1']"])
def test_a_files_choice_of_gpus_is_not_ignored_in_silence(read, choice):
    lines = "deploy: {resources: {reservations: {devices: [{capabilities: [gpu], %s}]}}}"
    assert read(lines % "count: all", gpus="all")
    with pytest.warns(UserWarning, match="all that `gpus` grants"):
        read(lines % choice, gpus="all")


@pytest.mark.parametrize("place", ["/", "/proc/sys"])
def test_a_link_in_the_image_leads_no_volume_to_the_sandboxs_own_paths(read, tmp_path, place):
    (tmp_path / "image").mkdir()
    (tmp_path / "image/data").symlink_to(place)
    with pytest.raises(PolicyError, match="is the sandbox's own"):
        prepare(read("volumes: [/data]"), tmp_path / "image")
