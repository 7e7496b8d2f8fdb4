import os
from textwrap import dedent, indent

import pytest

SAFE = """\
x-safe: &safe {image: app, user: "1000", mem_limit: 1g, cpus: 0.5, pids_limit: 64}
services:
  app:
    <<: *safe
"""


def service(audit, settings, rest=""):
    """A service with no finding, and then `settings` from line 5 on."""
    return audit.write("compose.yaml", SAFE + indent(settings, "    ") + "\n" + dedent(rest))


def lines(audit, *arguments):
    return [item.replace("compose.yaml:", "") for item in audit.found(*arguments)]


CASES = [
    ("", []),
    ("user: root", ["root 5"]),
    ("user: 0:0", ["root 5"]),
    ("user:", ["root 3"]),
    ("privileged: true", ["privileged 5"]),
    ('privileged:\t"Yes"\t', ["privileged 5"]),
    ("privileged: false", []),
    ("post_start:\n- {command: x, privileged: true}\n- {command: x, user: root}", ["privileged 6", "root 7"]),
    ("cap_add:\n- cap_sys_admin\n- NET_RAW", ["capability 6", "capability 7"]),
    ("cap_drop: [all]\ncap_add:\n- CHOWN\n- NET_ADMIN", ["capability 8"]),
    ("pid: host\nipc: host\nuts: host", [f"host-namespace {line}" for line in (5, 6, 7)]),
    ("network_mode: host\nuserns_mode: host\ncgroup: host", [f"host-namespace {line}" for line in (5, 6, 7)]),
    ("network_mode: none\nipc: private", []),
    ("pid: container:other", ["undetermined 5"]),
    ("security_opt:\n- seccomp:unconfined\n- apparmor=unconfined", ["mac 7", "seccomp 6"]),
    ("security_opt:\n- label:disable\n- label=type:spc_t", ["mac 6", "mac 7"]),
    ("security_opt: [systempaths=unconfined]", ["host-path 5"]),
    ("security_opt: [no-new-privileges:true, apparmor=mine, seccomp=unconfined, seccomp=builtin]", []),
    ("security_opt: [seccomp=absent.json]", ["undetermined 5"]),
    ("mem_limit: 0\ncpus:\npids_limit: -1", ["limit 3", "limit 5", "limit 7"]),
    ("mem_limit:\ncpus:\npids_limit:\ndeploy: {resources: {limits: {memory: 1G, cpus: '1', pids: 9}}}", []),
    ("mem_limit:\ndeploy: {resources: {reservations: {memory: 1G}}}", ["limit 3"]),
    ("use_api_socket: true", ["engine-socket 5"]),
    ("volumes:\n- type: bind\n  source: /proc\n  target: /p", ["host-path 7"]),
    ("volumes:\n- {type: tmpfs, target: /run}\n- /proc\n- data:/var/run/docker.sock", []),
    ("devices:\n- /dev/sda:/dev/x\n- /dev/dri", ["host-path 6"]),
    ("volumes_from: [container:other]", ["undetermined 5"]),
    ("Privileged: true", ["undetermined 5"]),
    ("privileged: ${P}", ["undetermined 5"]),
    ("privileged: ${P:-${Q:-true}}", ["privileged 5"]),
    ("user: ${U:?needed}", ["undetermined 5"]),
    ("user: 5:$G\nimage: $IMAGE\nvolumes: [./a$$b:$TARGET]", []),
    ("volumes:\n- ${DATA}:/data\n- $WHOLE", ["undetermined 6", "undetermined 7"]),
    ("volumes:\n- ${SOCK:-${RUNTIME}/docker.sock}:/s", ["engine-socket 6"]),
    ("user:\nbuild:\n  dockerfile_inline: |\n    FROM a\n    USER root", ["root 9"]),
    (
        "build: {context: 'https://example.invalid/a.git', network: host}",
        ["host-namespace 5", "undetermined 5"],
    ),
]


@pytest.mark.parametrize(("settings", "expected"), CASES)
def test_findings_however_it_is_saved(audit, tmp_path, settings, expected):
    path = tmp_path / service(audit, settings)
    assert lines(audit, path.name) == expected
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert lines(audit, path.name) == expected


@pytest.mark.parametrize(
    ("source", "rule"),
    [
        ("/var/run/docker.sock", "engine-socket"),
        ("//var/run/../run//docker.sock", "engine-socket"),
        ("/run/user/1000/podman/podman.sock", "engine-socket"),
        ("/var/run/", "engine-socket"),
        ("/run/containerd", "engine-socket"),
        (r"\\.\pipe\docker_engine", "engine-socket"),
        ("/", "host-path"),
        ("/proc/1/root", "host-path"),
        ("../" * 20 + "proc", "host-path"),
        ("./link", "host-path"),
        ("/sys/fs/cgroup", "host-path"),
        ("${HOME}/.ssh", "host-path"),
        ("~", "host-path"),
        ("/processes", None),
        ("/etc/localtime", None),
        ("${PWD}/proc", None),
        (r"C:\Users\me\app", None),
    ],
)
def test_short_and_long_volumes_agree(audit, tmp_path, source, rule):
    (tmp_path / "link").symlink_to("/proc")
    for entry in f"'{source}:/x'", f"'{source}:/x:ro,z'", f"{{type: bind, source: '{source}', target: /x}}":
        assert lines(audit, service(audit, f"volumes: [{entry}]")) == ([f"{rule} 5"] if rule else [])


def test_what_is_defined_at_the_top(audit):
    rest = """\
        volumes:
          data: {driver_opts: {type: none, o: bind, device: /proc}}
        secrets:
          key: {file: /run/docker.sock}
        networks:
          outside: {external: true, name: host}
    """
    service(audit, "volumes: [data:/d]\nsecrets: [key]\nnetworks: [outside]", rest)
    assert lines(audit, ".") == ["engine-socket 11", "host-namespace 7", "host-path 9"]


def test_what_comes_from_another_service(audit):
    rest = "  other: {<<: *safe, pid: host, volumes: [/proc:/p], volumes_from: [app]}\n"
    audit.write("compose.yaml", SAFE + "    pid: service:other\n    volumes_from: [other:ro]\n" + rest)
    found = [(item["subject"], item["rule"]) for item in audit.report(".")["findings"]]
    assert sorted(found) == [
        (f"service {name}", rule) for name in ("app", "other") for rule in ("host-namespace", "host-path")
    ]


def test_the_first_of_several_anchors_wins(audit):
    text = "x-a: &a {pid: host}\nx-b: &b {pid: '', ipc: host}\n" + SAFE.replace("*safe", "[*a, *b, *safe]")
    assert lines(audit, audit.write("compose.yaml", text)) == ["host-namespace 1", "host-namespace 2"]


@pytest.mark.parametrize(("action", "expected"), [("ALLOW", ["seccomp 5"]), ("ERRNO", [])])
def test_a_seccomp_profile(audit, action, expected):
    audit.write("profile.json", f'{{"defaultAction": "SCMP_ACT_{action}"}}')
    assert lines(audit, service(audit, "security_opt: [seccomp=./profile.json]")) == expected


def test_variables(audit, monkeypatch):
    service(audit, "privileged: ${P:-false}")
    monkeypatch.setenv("P", "true")
    assert lines(audit, ".") == []
    assert "P was taken to be unset" in audit.report(".")["notes"][0]["message"]
    assert lines(audit, ".", "-e", "P") == ["privileged 5"]
    audit.write(".env", b'\xef\xbb\xbfPASSWORD=a${b\r\nexport ON="true" # why\r\nP=$ON\r\n')
    assert lines(audit, ".") == ["privileged 5"]
    assert lines(audit, ".", "-e", "ON=no") == []
    assert lines(audit, ".", "--env-file", audit.write("other.env", "P: off")) == []
    audit.write(".env", "A=1\n\nP='true\n")
    assert ".env:3: Expected NAME=VALUE" in audit.error(".")


def test_overrides(audit):
    service(
        audit, "privileged: true\ncap_add: [BPF]\nvolumes: [/proc:/a, /sys:/b]\nsecurity_opt: [label=disable]"
    )
    override = """
        services:
          app:
            privileged: !reset null
            cap_add: [SYS_ADMIN]
            volumes: [{type: bind, source: ./data, target: /a}]
            security_opt: !override [no-new-privileges]
    """
    name = audit.write("compose.override.yaml", override)
    merged = ["capability compose.override.yaml:4", "capability 6", "host-path 7"]
    assert lines(audit, ".") == lines(audit, "compose.yaml", name) == merged
    assert lines(audit, "compose.yaml") == ["capability 6", *["host-path 7"] * 2, "mac 8", "privileged 5"]
    assert audit.report("compose.yaml")["notes"][0]["place"]["file"] == name


def test_files_chosen_in_dotenv(audit):
    service(audit, "")
    audit.write("prod.yaml", "services: {app: {pid: host}}\n---\nservices: {app: {uts: host}}")
    audit.write(".env", "COMPOSE_FILE=compose.yaml:prod.yaml")
    assert lines(audit, ".") == ["host-namespace prod.yaml:1", "host-namespace prod.yaml:3"]


def test_extends_and_include(audit):
    base = """
        services:
          first: {privileged: true, pid: host, build: .}
          second: {extends: first, cap_add: [BPF]}
    """
    audit.write("lib/base.yaml", base)
    audit.write("lib/Dockerfile", "FROM a\nUSER root")
    audit.write("sub/more.yaml", SAFE.replace(" app:", " more:") + "    ipc: $MODE")
    audit.write("sub/.env", "MODE=host")
    settings = "extends: {file: lib/base.yaml, service: second}\nprivileged: false\nuser: !reset"
    assert lines(audit, service(audit, settings, "include: [sub/more.yaml]")) == [
        "capability lib/base.yaml:3",
        "host-namespace lib/base.yaml:2",
        "host-namespace sub/more.yaml:5",
        "root lib/Dockerfile:2",
    ]


def test_a_file_passed_off_as_a_dockerfile_is_not_quoted(audit):
    audit.write("private", "canary")
    said = audit.error(service(audit, "build: {dockerfile: private}"))
    assert "private:1" in said
    assert "canary" not in said.lower()


def test_the_user_comes_from_the_build(audit):
    audit.write("web/App.docker", "FROM a AS run\nARG U=app\nUSER $U\nFROM a")
    build = "build: {context: web, dockerfile: App.docker, target: run, args: [U=%s]}"
    assert lines(audit, service(audit, "user:\n" + build % "5")) == []
    assert lines(audit, service(audit, "user:\n" + build % "0")) == ["root web/App.docker:3"]
    assert lines(audit, service(audit, build % "0")) == []


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("privileged: maybe", "5: Write true or false"),
        ("privileged: false\nprivileged: true", "6: 'privileged' is set twice"),
        ("cap_add: SYS_ADMIN", "5: Expected a list"),
        ("volumes:\n- /proc: /p", "6: A volume needs a `target`"),
        ("mem_limit: lots", "5: Write a number"),
        ("user: 'a", "not valid YAML"),
        ("x-a: &a [*a]", "5: No anchor &a"),
        ("x-a: " + "[" * 99 + "]" * 99, "5: The file is nested too deeply"),
        (
            "x-0: &a0 [x]\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "too large",
        ),
        ("extends: app", "5: The service app extends itself"),
        ("extends: apq", "Did you mean 'app'"),
        ("extends: {file: absent.yaml, service: a}", "5: absent.yaml: No such file"),
        ("extends: {file: pipe, service: a}", "5: pipe is not a regular file"),
        ("extends: {file: $F, service: a}", "5: This path depends on F"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unreadable_service(audit, settings, said):
    os.mkfifo("pipe")
    assert said in audit.error(service(audit, settings))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "There are no `services`"),
        ("services:\n\tapp: {}", "Replace the tabs"),
        ("services:\n  app:\n    image:\xa0a\n    user: b", "non-breaking spaces"),
        ("just words", "neither a Compose file nor a Dockerfile"),
        ("apiVersion: v1\nkind: Pod", "'apiVersion' is not a top-level key"),
        ("include: [compose.yaml]", "include itself"),
        ("include: ['oci://example.invalid/app']", "is not fetched"),
    ],
)
def test_an_unreadable_project(audit, text, said):
    assert said in audit.error(audit.write("compose.yaml", text))
