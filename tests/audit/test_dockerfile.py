import pytest

CASES = {
    "no user": ("FROM debian\nRUN true\n", ["root 1"]),
    "a user": ("FROM debian\nUSER app\n", []),
    "root only to install": ("FROM debian\nUSER root\nRUN true\nUSER 10:0\n", []),
    "back to root": ("FROM debian\nUSER app\nUSER root:staff\n", ["root 3"]),
    "root by number": ('FROM debian\nUSER "00:10"\n', ["root 2"]),
    "a name that begins like root": ("FROM debian\nUSER rootless\n", []),
    "user of another stage": ("FROM a AS build\nUSER app\nFROM b\n", ["root 3"]),
    "root in another stage": ("FROM a AS build\nUSER root\nFROM b\nUSER app\n", []),
    "inherited user": ("FROM a AS Base\nUSER app\nFROM b\nFROM --platform=linux/arm64 base\n", []),
    "inherited root": ("FROM a AS base\nUSER 0\nFROM base\n", ["root 2"]),
    "stage chosen by an argument": ("ARG B=base\nFROM a AS base\nUSER app\nFROM $B\n", []),
    "argument": ("FROM a\nARG U=root\nUSER ${U}\n", ["root 3"]),
    "global argument, declared": ("ARG U=app\nFROM a\nARG U\nUSER $U\n", []),
    "global argument, undeclared": ("ARG U=app\nFROM a\nUSER $U\n", ["undetermined 3"]),
    "ENV outranks ARG": ("FROM a\nENV U=0\nARG U=app\nUSER $U\n", ["root 4"]),
    "old ENV form": ("FROM a\nENV U root\nUSER $U\n", ["root 3"]),
    "default": ("FROM a\nUSER ${U:-root}\n", ["root 2"]),
    "unknown through another variable": ("FROM a\nARG A\nENV U=$A\nUSER ${U:-app}\n", ["undetermined 4"]),
    "unknown group": ("FROM a\nUSER app:$G\n", []),
    "pattern": ("FROM a\nARG U=root.x\nUSER ${U%.x}\n", ["undetermined 3"]),
    "doubling variables": ("FROM a\nENV A=x\n" + "ENV A=$A$A\n" * 60 + "USER $A\n", ["undetermined 63"]),
    "heredoc": ("FROM a\nRUN <<EOF cat\nUSER app\nEOF\n", ["root 1"]),
    "two heredocs": ("FROM a\nUSER 1\nCOPY <<-'A' <<B /x/\n\tUSER root\n\tA\nFROM b\nB\n", []),
    "continued RUN": ("FROM a\nRUN echo \\\n# comment\n\nUSER app\n", ["root 1"]),
    "backtick": ("# escape=`\nFROM a\nWORKDIR C:\\\nUSER `\n  root\n", ["root 4"]),
    "trigger": ("FROM a AS base\nUSER app\nONBUILD USER root\nFROM base\n", ["root 3"]),
    "trigger that never fires": ("FROM a\nUSER app\nONBUILD USER root\nONBUILD RUN <<E\nUSER 0\nE\n", []),
    "volumes for the host": (
        'FROM a\nUSER 1\nVOLUME ["/var/run/docker.sock", "/host/proc"]\n',
        ["engine-socket 3", "host-path 3"],
    ),
    "volumes, bare and by variable": (
        "FROM a AS base\nENV S=/run/podman.sock\nVOLUME /data $S\nFROM base\nVOLUME /rootfs/\nUSER 1\n",
        ["engine-socket 3", "host-path 5"],
    ),
    "volumes of its own": (
        "FROM a\nVOLUME /var/lib/docker /etc /home /run /hosting /host/data\nUSER 1\n",
        [],
    ),
    "volume of another stage": ("FROM a\nVOLUME /host/proc\nFROM b\nUSER 1\n", []),
    "build steps": (
        "FROM a\nRUN --security=insecure x\nRUN --network=host x\nRUN x --network=host\nUSER 1\n",
        ["host-namespace 3", "privileged 2"],
    ),
}
SAVED = {
    "tidy": str.encode,
    "crlf and bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "latin-1": lambda text: f"{text}# café".encode("latin-1"),
    "lower case": lambda text: text.replace("USER", "user").replace("FROM", "  from").encode(),
}


@pytest.mark.parametrize(("text", "expected"), CASES.values(), ids=CASES)
def test_findings_however_it_is_saved(audit, text, expected):
    for name, save in SAVED.items():
        found = audit.found(audit.write("Dockerfile", save(text)))
        assert [item.replace("Dockerfile:", "") for item in found] == expected, name


def test_build_arguments_and_stage(audit):
    audit.write("Dockerfile", "FROM a AS dev\nFROM a\nARG U=app\nUSER $U\n")
    assert "$U was read as 'app'" in audit.report("Dockerfile")["notes"][0]["message"]
    assert audit.found("Dockerfile", "--build-arg", "U=0") == ["root Dockerfile:4"]
    assert audit.found("Dockerfile", "--stage", "dev") == ["root Dockerfile:1"]
    assert "Did you mean 'dev'" in audit.error("Dockerfile", "--stage", "deb")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "There is no FROM"),
        ("ARG A\n", "There is no FROM"),
        ("USER app\n", "Dockerfile:1: Only ARG"),
        ("FROM a\nRUN x\n  && y\n", "Dockerfile:3: This is not a valid Dockerfile: unknown instruction."),
        ("FROM a\nRUN <<EOF\nUSER app\n", "heredoc"),
        ("FROM a\nUSER root # for now\n", "Dockerfile:2: Write `USER NAME`"),
        ("FROM a\nUSER ${U\n", "Dockerfile:2: A variable or a quote is malformed"),
        ("FROM a\rUSER app\r", "CR alone"),
    ],
)
def test_unreadable(audit, text, said):
    assert said in audit.error(audit.write("Dockerfile", text))
