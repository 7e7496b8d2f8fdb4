"""Reading a Dockerfile: its config, how it was saved, and what is wrong with it."""

import contextlib
import io
import re

import pytest

import isolate
from isolate import BuildError, PolicyError, UnsupportedError
from isolate.formats.dockerignore import Ignored
from isolate.images import config_of, originals, resolve
from tests.audit.test_dockerfile import SAVED
from tests.support import images

from .cases import CASES, UNLIKE_BUILDAH

SECOND = 10**9
CONFIGS = {
    "commands": {"Entrypoint": ["echo", "a"], "Cmd": ["/bin/sh", "-c", "b c"]},
    "entry point drops the command": {"Entrypoint": ["/bin/sh", "-c", "echo new"]},
    "expansions": {"Env": [images.PATH, "F=a.txt", "EMPTY=", "A=default", "B=set", "C=e", "D=$F", "E=$F"]},
    "metadata": {
        "Labels": {"a": "2", "b.c": "two words"},
        "ExposedPorts": {port: {} for port in ("80/tcp", "53/udp", "7000/tcp")},
        "StopSignal": "SIGQUIT",
    },
    "healthcheck": {
        "Healthcheck": {
            "Test": ["CMD-SHELL", "test -e /up"],
            **{"Interval": 90 * SECOND, "Timeout": SECOND // 2, "StartPeriod": 2 * SECOND, "Retries": 4},
        }
    },
    "healthcheck forms": {"Healthcheck": {"Test": ["NONE"]}},
    "onbuild recorded": {"OnBuild": ["RUN touch /later", "COPY a.txt /"]},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_config(project, name):
    assert config_of(project.build(CASES[name])) == {"Env": [images.PATH], **CONFIGS[name]}


def test_where_buildah_and_docker_differ_it_is_as_dockers(project):
    files, config = project.read(project.build(UNLIKE_BUILDAH))
    assert "/last" in files
    assert config["config"] == {
        "Shell": ["/bin/ash", "-c"],
        "Cmd": ["/bin/ash", "-c", "run"],
        "ExposedPorts": {"7000/tcp": {}, "7001/tcp": {}},
        "Env": [images.PATH, "W=C:\\dir"],
        "WorkingDir": "/last",
    }


def test_arguments_have_scopes_and_env_outranks_them(project):
    text = """ARG A=outer B=outer
FROM scratch AS first
LABEL undeclared=$A
ARG A C=$A-2 GIVEN=default
ENV D=env
ARG D=arg
FROM first AS second
LABEL a=$A b=$B c=$C d=$D given=$GIVEN trimmed=${GIVEN%%.*}
FROM scratch
"""
    image = project.build(text, args={"GIVEN": "1.2.3"}, target="SECOND", labels={"own": "x"})
    labels = {"undeclared": "", "a": "outer", "b": "", "c": "outer-2", "d": "env", "given": "1.2.3"}
    assert config_of(image)["Labels"] == {**labels, "trimmed": "1", "own": "x"}


def test_the_triggers_of_a_tagged_image_fire_once(project):
    project.build("FROM base\nONBUILD COPY <<EOF /t\nONBUILD is text here\nEOF\n", tag=["parent", "other:1"])
    files, config = project.read(project.build("FROM other:1\n"))
    assert files["/t"][-1] == "ONBUILD is text here\n"
    assert "OnBuild" not in config["config"]


def test_it_is_the_same_image_however_the_files_are_saved(project):
    text = "# escape=`\nFROM scratch\nCOPY `\n # why\n . /c\nCOPY <<EOF /h\none\nEOF\nUSER 5\n"
    ignore = "*\n!*.txt\n b.txt \n"
    found = set()
    for save in SAVED.values():
        (project.context / ".dockerignore").write_bytes(save(ignore))
        found.add(project.build(save(text)))
    found.add(isolate.build(project.context, dockerfile=io.StringIO(text.replace("\n", "\r\n"))))
    (image,) = found
    assert project.read(image)[0].keys() == {"/c", "/c/a.txt", "/h"}


@pytest.mark.parametrize(
    ("patterns", "hidden", "kept"),
    [
        ("*.md", "a.md a.md/b", "d/a.md a.mdx"),
        ("/d/\n#e", "d d/e", "dd #e"),
        ("**/x", "x a/x a/b/x/c", "ax"),
        ("**.go", "a.go d/a.go", "a.goo"),
        ("d/**", "d/a d/a/b", "d"),
        ("a/**/b", "a/b a/x/y/b", "b"),
        ("*\n!d/keep\nd/keep/not", "a d d/keep/not", "d/keep d/keep/yes"),
        ("[^a-c]?\n\\*", "dx *", "ax d"),
        ("*a" * 40 + "b", "a" * 40 + "b", "a" * 200),
    ],
)
def test_dockerignore(patterns, hidden, kept):
    ignored = Ignored.parse(patterns, ".dockerignore")
    assert [path for path in f"{hidden} {kept}".split() if path in ignored] == hidden.split()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("RUNN x", "unknown instruction"),
        ("COPY one", "Write `COPY SOURCE... DESTINATION`"),
        ("COPY --chwon=1 a b", "Did you mean 'chown'"),
        ("COPY --chmod=9 a.txt b", "--chmod takes a mode"),
        ("COPY --from=later a b\nFROM base AS later\nFROM first", "has to come before"),
        ("COPY [a b", "stray `[`"),
        ("RUN", "needs something"),
        ("RUN --mount=type=cash,target=/c x", "Did you mean 'cache'"),
        ("RUN --mount=type=cache x", "needs `target=`"),
        ("RUN --mount=type=secret,id=key,required x", "the secret 'key' is required"),
        ("SHELL bash -c", "JSON array"),
        ("EXPOSE 70000", "up to 65535"),
        ("EXPOSE" + " 1-65535" * 1000, "at most 200000 ports"),
        ('COPY ["\\ud800", "/"]', "surrogate"),
        ("STOPSIGNAL SIGNONE", "not a signal"),
        ("HEALTHCHECK --interval=5 CMD x", "a duration"),
        ("HEALTHCHECK x", "Write `HEALTHCHECK"),
        ("ENV A=${B:?needed}", "B: needed"),
        ('ENV A="open', "quote"),
        ("ENV A=${PATH##" + "*a" * 20 + "}", "too many stars"),
        ("ENV A=" + "${PATH//?/" * 5 + "x" + "}" * 5, "could grow too long"),
    ],
)
def test_a_mistake_is_told_with_its_line(project, text, said):
    with pytest.raises(BuildError, match=f"Dockerfile:3: .*{re.escape(said)}"):
        project.build(f"FROM base AS first\n\n{text}\n")


def test_variables_that_double_are_stopped(project):
    with pytest.raises(BuildError, match="grows to more than"):
        project.build("FROM scratch\nENV A=x\n" + "ENV A=$A$A\n" * 60)


@pytest.mark.parametrize(
    "text",
    [
        "# syntax=example.test/frontend\nFROM base",
        "FROM --platform=linux/s390x base",
        "FROM base\nRUN --network=host x",
        "FROM base\nARG S=insecure\nRUN --security=$S x",
        "FROM base\nRUN --device=gpu x",
        "FROM base\nRUN --mount=type=ssh x",
        "FROM base\nRUN --mount=type=tmpfs,target=/t,size=1m x",
        "FROM base\nADD https://example.test/project.git#main /p",
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(project, text):
    with pytest.raises(UnsupportedError, match=r"Dockerfile:\d: .+ is not supported\. \w"):
        project.build(text)


@pytest.mark.parametrize(
    ("arguments", "error", "said"),
    [
        ({"tag": "Upper"}, PolicyError, "not a name for an image"),
        ({"tag": "./path"}, PolicyError, "not a name for an image"),
        ({"args": {"A": 1}}, PolicyError, "must be text"),
        ({"secrets": {"a": 1}}, PolicyError, "give text, bytes or a Path"),
        ({"target": "frist"}, BuildError, "Did you mean 'first'"),
        ({"dockerfile": "missing"}, BuildError, "No such file"),
    ],
)
def test_bad_arguments(project, arguments, error, said):
    with pytest.raises(error, match=said):
        project.build("FROM base AS first\n", **arguments)


def test_an_image_that_was_cached_without_its_config_is_read_again(cache):
    with contextlib.ExitStack() as cleanup:
        resolve(images.archive("busybox"), cleanup).root.with_name(originals.CONFIG).unlink()
    assert config_of(images.archive("busybox")) == {"Env": [images.PATH]}
