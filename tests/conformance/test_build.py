"""RUN, on each backend, and what a built image is like there."""

import asyncio
import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import isolate
from isolate import BuildError, Limits, Sandbox
from isolate.images import inventory
from isolate.images.build_cache import BuildCache
from tests.builder import cases
from tests.builder.project import Project, cache, directory, file  # noqa: F401
from tests.host import token
from tests.support import images
from tests.support.servers import reaching
from tests.waiting import seconds


@pytest.fixture
def project(backend, cache, tmp_path):  # noqa: F811
    Sandbox(backend, image="base", as_built=True).close()  # a backend that takes no image says so here
    project = Project(tmp_path)
    project.backend = backend
    return project


def fresh():
    """The start of a Dockerfile whose steps no other test or backend has cached."""
    return f"FROM base\nARG TEST={token()}\n"


def test_a_layer_is_just_what_the_step_changed_and_the_next_step_sees_it(project, make):
    text = f"""{fresh()}{cases.ACCOUNTS}\
RUN mkdir -m 777 /o /one /again && touch /one/x /two /again/old /o/busy \\
    && echo 1 > /o/s && ln /o/s /o/hard \\
    && chown 70:50 /o/s && chmod 6755 /o/s && echo changed > /etc/hosts; (while :; do : > /o/busy; done) &
RUN rm -r /one /two /again /bin/yes && touch /one && mkdir /two /again && rm /o/busy
ENV A=b
USER app:db
WORKDIR /o
RUN ls /again /two > listed; stat -c '%u:%g %a %h' s > seen; env | sort | grep -v '^TEST' > env
"""
    changes = project.changes(text, tag="app")
    variables = f"A=b\nHOME=/home/app\n{images.PATH}\nPWD=/o\nSHLVL=1\n"
    assert changes.pop("/etc/passwd")[-1].endswith("app:x:1234:50::/home/app:/bin/sh\n")
    assert changes.pop("/etc/group")
    assert changes == {
        **{"/bin/yes": None, "/one": file(""), "/two": directory(), "/again": directory()},
        **{
            "/o": directory(0o777),
            "/o/s": file("1\n", 0o6755, 70, 50),
            "/o/hard": file("1\n", 0o6755, 70, 50),
        },
        "/o/listed": file("/again:\n\n/two:\n", uid=1234, gid=70),
        "/o/seen": file("70:50 6755 2\n", uid=1234, gid=70),
        "/o/env": file(variables, uid=1234, gid=70),
    }
    assert make(image="app", as_built=True).shell("id -un; pwd; stat -c %u s").stdout == "app\n/o\n70\n"
    assert make(image="app").files.read_text("/o/hard") == "1\n"


def test_a_step_runs_in_an_image_of_one_file(project, make):
    image = project.build(cases.CASES["run in scratch"], cache=False)
    assert project.read(image)[0].keys() == {"/busybox", "/made"}
    assert make(image=image, as_built=True).exec(["/busybox", "cat", "/made"]).stdout == "made\n"


def test_mounts_show_their_files_and_leave_none(project):
    text = f"""FROM base AS other
COPY --chown=5:6 b.txt /o/
{fresh()}\
RUN --mount=type=cache,target=/var/c,uid=7 --mount=source=src,target=/m --mount=type=tmpfs,target=/m/t \\
    --mount=from=other,source=/o,target=/w,rw <<EOF
#!/bin/sh -e
cat /m/main.c /w/b.txt > /var/c/kept; stat -c %u /var/c /w/b.txt >> /var/c/kept; ls /m/lib >> /var/c/kept
touch /w/new /m/t/new; ! touch /m/new
EOF
RUN --mount=type=cache,target=/var/c,uid=7,ro cp /var/c/kept /kept && ! touch /var/c/new
"""
    assert project.changes(text) == {"/kept": file("main\nb\n7\n5\nutil.c\n")}


def test_a_secret_reaches_its_step_and_neither_a_layer_nor_the_cache(backend, project, cache):  # noqa: F811
    secrets, start = {"key": token() * 2}, fresh()
    mounts = (
        "--mount=type=secret,id=key,uid=5 --mount=type=secret,id=key,env=KEY --mount=type=secret,id=absent"
    )
    script = 'cd /run/secrets; test "$KEY" = "$(cat key)" && stat -c "%n %u %a" * > /seen'
    assert project.changes(f"{start}RUN {mounts} {script}", secrets=secrets) == {"/seen": file("key 5 400\n")}
    for place in "/left", "/c/left":
        with pytest.raises(BuildError, match=f"left the secret 'key' in '{place}'"):
            project.build(
                f"{start}RUN {mounts} --mount=type=cache,target=/c echo $KEY > {place}", secrets=secrets
            )
    found = subprocess.run(["grep", "-rlsF", secrets["key"], cache / "images"], capture_output=True)
    assert not found.stdout


def test_a_step_reaches_only_the_callers_network_and_none_of_the_hosts_files(backend, project, serve):
    allowed, other = serve("files.test"), serve("other.test")
    canary = project.context / "a.txt"
    digest = hashlib.sha256(b"files.test").hexdigest()
    text = f"""{fresh()}ADD --checksum=sha256:{digest} {allowed.url}/name%201 /added/
RUN wget -qO /got {allowed.url} && ! wget -q {other.url} && ! cat {canary}
RUN --network=none ! wget -q {allowed.url}/offline
"""
    network = isolate.Network([allowed.entry], reaching(allowed, other).hosts)
    changes = project.changes(text, network=network)
    assert (changes["/added/name 1"], changes["/got"]) == (file("files.test", 0o600), file("files.test"))
    for step, said in {
        other.url: "download failed",
        f"--checksum=sha256:{'0' * 64} {allowed.url}": digest,
    }.items():
        with pytest.raises(BuildError, match=said):
            project.build(f"FROM base\nADD {step}/bad /", network=network)
    assert ([seen.path for seen in allowed.seen], other.connections) == (["/name%201", "/", "/bad"], 0)


def test_a_failed_step_gives_its_output_and_keeps_the_steps_before_it(project):
    start = f"{fresh()}RUN touch /first\n"
    with pytest.raises(
        BuildError, match=r"Dockerfile:4: `RUN .*` failed, with exit code 3.\nout\n"
    ) as caught:
        project.build(f"{start}RUN echo out; printf '\\033[2Jerr' >&2; exit 3")
    assert (caught.value.exit_code, sorted(caught.value.output.split())) == (3, ["\033[2Jerr", "out"])
    assert {"  | out", "  | \\x1b[2Jerr"} < set(project.lines)
    with pytest.raises(BuildError, match="timeout"):
        project.build(f"{start}RUN sleep 60", limits=Limits(timeout=0.2))
    assert project.cached == [3]


def test_builds_at_once_share_their_steps(project, backend):
    context, lines = project.write(f"{fresh()}RUN echo ran; head -c 9 /dev/urandom > /random"), []
    with ThreadPoolExecutor() as threads:
        builds = [
            threads.submit(isolate.build, context, backend=backend, on_progress=lines.append) for _ in "abc"
        ]
    assert len({build.result() for build in builds}) == 1
    assert lines.count("  | ran") == 1


def test_cancelling_a_build_ends_its_step_and_leaves_nothing(project, backend):
    context, before = project.write(f"{fresh()}RUN echo begun; sleep 600"), inventory.list_images()

    async def main():
        begun = asyncio.Event()
        told = {"on_progress": lambda line: line == "  | begun" and begun.set()}
        task = asyncio.create_task(isolate.build_async(context, backend=backend, **told))
        await asyncio.wait_for(begun.wait(), seconds(60))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert [image.digest for image in inventory.list_images()] == [image.digest for image in before]
    assert not list(Path(BuildCache().path).parent.glob("*/work/*"))


def test_another_process_waits_for_a_step_and_takes_it_over_when_its_build_is_killed(project, backend):
    if not isinstance(backend, str):
        pytest.skip("the command line takes a backend's name")
    text = (
        f'{fresh()}RUN touch /first\nRUN echo begun; test "$http_proxy" != hang || sleep 600; touch /second\n'
    )
    argv = [sys.executable, "-m", "isolate", "build", project.write(text), "-b", backend]
    # That argument's value is no part of a step's key.
    with subprocess.Popen([*argv, "--build-arg=http_proxy=hang"], stderr=subprocess.PIPE, text=True) as first:
        try:
            assert "  | begun\n" in first.stderr
            told = {"on_progress": lambda line: "waiting" in line and first.kill()}
            image = isolate.build(project.context, backend=backend, args={"http_proxy": ""}, **told)
            assert first.wait(seconds(20)) < 0
        finally:
            first.kill()
    assert {"/first", "/second"} < project.read(image)[0].keys()
    assert not [image for image in inventory.list_images() if image.digest.startswith("sha256:00000000")]
    assert not [path for path in Path(BuildCache().path).parent.glob("*/work/*") if os.path.isdir(path)]
