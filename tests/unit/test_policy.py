import codecs
import datetime
import json
import os
import pickle
import subprocess
import sys

import attrs
import pytest

from isolate import Limits, Mount, Policy, PolicyError, Sandbox
from isolate.policy import PolicyFields
from tests.host import CHECKOUT, plant


@pytest.fixture(autouse=True)
def _beside_some_data(tmp_path, monkeypatch):
    monkeypatch.chdir(plant(tmp_path, {"data/file": "", "données/file": ""}))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sandbox("gvsior"), "backend: .*Did you mean 'gvisor'"),
        (lambda: Sandbox("docker"), "backend: .*Did you mean 'container'"),
        (lambda: Sandbox(3), "backend: 3 is neither"),
        (lambda: Sandbox(mount=[]), "'mount'. Did you mean 'mounts'"),
        (lambda: Sandbox(timeout=60), r"'timeout'. Write limits=Limits\(timeout=...\).$"),
        (lambda: Sandbox(memory="1GiB"), r"limits=Limits\(memory="),
        (lambda: Sandbox(mem_limit="1g"), r"limits=Limits\(memory="),
        (lambda: Sandbox(allowed_hosts=[]), r"network=Network\(allow="),
        (lambda: Sandbox(volumes=[]), "Did you mean 'mounts'"),
        (lambda: Sandbox(imgae="a"), "Did you mean 'image'"),
        (lambda: Sandbox(verbose=True), "'verbose'. Choose from"),
        (lambda: Policy(image="a"), r"Sandbox\(image="),
        (lambda: Limits(timeout_seconds=1), "Did you mean 'timeout'"),
        (lambda: Sandbox(policy="policy.toml"), "policy: .*from_file"),
        (lambda: Policy(workdri="/a"), "Did you mean 'workdir'"),
        (lambda: Policy(workdir="work"), "workdir: .*absolute"),
        (lambda: Policy(syscalls="strcit"), "syscalls: .*Did you mean 'strict'"),
        (lambda: Policy(allow_root="false"), "allow_root: "),
        (lambda: Policy(env={"A": 1}), "env.A: "),
        (lambda: Policy(env={"A=B": ""}), "env: "),
        (lambda: Policy(env=["A=B"]), "env: "),
        (lambda: Policy(limits={"memory": 1}), "limits: .*Limits"),
        (lambda: Policy(devices=["/dev/absent"]), "devices: /dev/absent"),
        (lambda: Policy(devices="/dev/null"), "devices: expected a list"),
        (lambda: Policy(mounts=["data"]), r"mounts: .*Mount\('data'\)"),
        (lambda: Policy(mounts=["data:/data:rw"]), r"mounts: .*Mount\('data', '/data', 'rw'\)"),
        (lambda: Policy(mounts={"data": "/data"}), r"mounts: expected a list, such as \[Mount\("),
        (lambda: Policy(mounts=Mount("data")), "mounts: expected a list"),
        (lambda: Policy(mounts=[Mount("dtaa")]), "mounts: .*does not exist.*Did you mean .*/data"),
        (lambda: Policy(mounts=[Mount("/dev/null", "/a")]), "mounts: .*`devices`"),
        (lambda: Policy(mounts=[Mount("data", "/a"), Mount(".", "//a/")]), "mounts: two .* /a"),
        (lambda: Policy(mounts=[Mount("data/file", exclude=["x"])]), "mounts: .*is a file"),
        (lambda: Mount("data", mode="cpoy"), "mounts.mode: .*Did you mean 'copy'"),
        (lambda: Mount("data", "data"), "mounts.target: .*absolute"),
        (lambda: Mount(""), "mounts.source: "),
        (lambda: Mount("data", excludes=[]), "Did you mean 'exclude'"),
        (lambda: Mount("data", exclude=".env"), "mounts.exclude: expected a list"),
        (lambda: Mount("data", exclude=["/etc"]), "mounts.exclude: .*beneath"),
        (lambda: Mount("data", readonly=["a/../.."]), "mounts.readonly: .*beneath"),
        (lambda: Limits(memroy=1), "Did you mean 'memory'"),
        (lambda: Limits(memory="512MiBs"), "limits.memory: .*Did you mean 'MiB'"),
        (lambda: Limits(memory=512), "limits.memory: .*give a unit"),
        (lambda: Limits(memory="1MiB"), "limits.memory: '1MiB' is too small; the least is '16MiB'.$"),
        (lambda: Limits(timeout="1h30"), "limits.timeout: cannot read '1h30'"),
        (lambda: Limits(timeout="1e3s"), "limits.timeout: unknown unit"),
        (lambda: Limits(timeout="1 month"), "limits.timeout: unknown unit"),
        (lambda: Limits(lifetime="30d"), "limits.lifetime: .*at most 2000000 seconds"),
        (lambda: Limits(memory="1,5GB"), "limits.memory: cannot read"),
        (lambda: Limits(memory=10**400), "limits.memory: .*out of range"),
        (lambda: Limits(disk=None), "limits.disk: "),
        (lambda: Limits(cpus=0), "limits.cpus: "),
        (lambda: Limits(processes=1.5), "limits.processes: .*whole"),
        (lambda: Limits(processes=True), "limits.processes: "),
        (lambda: Limits(timeout=float("nan")), "limits.timeout: "),
        (lambda: Limits(lifetime=-1), "limits.lifetime: "),
    ],
)
def test_bad_input_names_the_field_and_the_way_out(make, message):
    with pytest.raises(PolicyError, match=message):
        make()


def test_quantities_as_people_write_them():
    sizes = ["512MiB", "512 mib", "512M", " 0.5Gi ", "536_870_912", 2**29, 2.0**29]
    assert {Limits(memory=size).memory for size in sizes} == {2**29}
    assert Limits(disk="1.5GB").disk == 1_500_000_000
    assert [Limits(timeout=t).timeout for t in ("250ms", "5m", "1 h", "None")] == [0.25, 300, 3600, None]


def test_times_in_words_and_in_parts():
    times = {"5 minutes": 300, "1h30m": 5400, "1d": 86400, "1 Hour, 30 mins": 5400, "2m 0.5s": 120.5}
    times |= {"1 day and 1 second": 86401, "1_000ms": 1, datetime.timedelta(minutes=2): 120}
    assert {time: Limits(timeout=time).timeout for time in times} == times


@pytest.mark.parametrize("limit", attrs.fields_dict(Limits))
def test_each_limit_given_to_the_sandbox_is_sent_to_limits(limit):
    with pytest.raises(PolicyError, match=rf"Limits\({limit}="):
        Sandbox(**{limit: 1})


def test_a_policy_is_a_value_that_cannot_change():
    variables, mounts = {"A": "1"}, [Mount("data")]
    policy = Policy(env=variables, mounts=mounts)
    copy = pickle.loads(pickle.dumps(policy))
    variables.clear(), mounts.clear()
    assert {policy, copy} == {Policy(env={"A": "1"}, mounts=[Mount(os.path.abspath("data"))])}
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        policy.allow_root = True
    assert Sandbox(policy=policy, workdir="/a").policy == attrs.evolve(policy, workdir="/a")


def test_every_field_is_a_typed_keyword_of_sandbox():
    assert PolicyFields.__annotations__.keys() == {field.alias for field in attrs.fields(Policy)}


TOML = """\
version = 1
env = { NOTE = "café" }
limits = { memory = "512MiB", timeout = "none" }

[[mounts]]
source = "../données"
target = "/data"
exclude = [".env"]
"""
JSON = json.dumps(
    {
        "env": {"NOTE": "café"},
        "limits": {"memory": 2**29, "timeout": None},
        "mounts": [{"source": "../données", "target": "/data", "exclude": [".env"]}],
    },
    indent=1,
    ensure_ascii=False,
)


@pytest.mark.parametrize("text", [TOML, JSON], ids=["toml", "json"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, line_end, mark, encoding):
    (tmp_path / "data/policy").write_bytes(mark + text.replace("\n", line_end).encode(encoding))
    assert Policy.from_file("data/policy") == Policy(
        env={"NOTE": "café"},
        limits=Limits(memory="512MiB", timeout=None),
        mounts=[Mount("données", "/data", exclude=[".env"])],
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"mount = []", "Did you mean 'mounts'"),
        (b"[limits]\nmemroy = 1", "limits: .*Did you mean 'memory'"),
        (b"timeout = 60", r"Put `timeout` in a \[limits\] table"),
        (b"limits = 1", "limits: expected a table"),
        (b"[mounts]\nsource = 'data'", "mounts: expected a list"),
        (b"[[mounts]]\ntarget = '/a'", "needs a source"),
        (b"[[mounts]]\nsoucre = 'data'", "Did you mean 'source'"),
        (b"\r\n", "is empty"),
        (b"version = 2", "version: .*Upgrade"),
        (b"\nworkdir = /a", "not valid TOML.*line 2"),
        (b"```toml\nversion = 1\n```", "Remove the lines of backticks"),
        ("\nversion =\xa01".encode(), "line 2.*U.00A0 NO-BREAK SPACE"),
        ("workdir = \u201c/a\u201d".encode(), "LEFT DOUBLE QUOTATION MARK"),
        (b'{"version": 1,\n}', "comma"),
        (b"{\n// note\n}", "JSON has no comments"),
        (b'{"allow_root": false, "allow_root": true}', "'allow_root' appears twice"),
        (b"workdir = '/caf\xe9'", "byte 15 is not UTF-8"),
        (None, "cannot read .*No such file"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    if content:
        (tmp_path / "policy").write_bytes(content)
    with pytest.raises(PolicyError, match=f"^policy: .*{message}"):
        Policy.from_file("policy")


def test_a_files_keywords_may_be_in_any_case(tmp_path):
    text = "syscalls = 'STRICT '\nrequire = ['Seccomp']\n[[mounts]]\nsource = 'data'\nmode = 'Copy'"
    (tmp_path / "policy").write_text(text)
    expected = Policy(syscalls="strict", require=["seccomp"], mounts=[Mount("data", mode="copy")])
    assert Policy.from_file("policy") == expected


def test_another_system_can_import_isolate_and_is_told_what_it_lacks():
    script = """
import asyncio, os, secrets, sys, attrs
for name in "O_DIRECTORY O_NOFOLLOW O_PATH O_NONBLOCK O_CLOEXEC geteuid uname register_at_fork".split():
    delattr(os, name)
sys.modules.update(dict.fromkeys(["fcntl", "pwd", "resource", "termios", "pyseccomp", "ctypes"]))
sys.platform = "elsewhere"
import isolate
try:
    isolate.Sandbox("process")
except isolate.BackendUnavailableError as error:
    print(error.cause)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=CHECKOUT, text=True)
    assert output == "The process backend needs Linux, and this is elsewhere.\n"
