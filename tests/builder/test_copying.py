"""COPY and ADD, which need no sandbox. tools/compat/check_buildah.py compares more of them with a peer."""

import lzma
import os
import tarfile
import zlib

import pytest

from isolate import BuildError, Limits, build
from tests.support import archives

from .cases import CASES
from .project import directory, file

A, B, MAIN, UTIL = file("a\n"), file("b\n"), file("main\n"), file("util\n")
PACKAGE = {
    "": directory(),
    "/pkg": directory(0o750),
    "/pkg/tool": file("tool", 0o4755, 70, 50),
    "/pkg/alias": file("tool", 0o4755, 70, 50),
    "/pkg/link": ("link", 0, 0, 0o777, "tool"),
}
EXPECTED = {
    "copy files": {
        **dict.fromkeys(("/new", "/new/dir", "/x y"), directory()),
        **{"/one": A, "/new/dir/a.txt": A, "/new/dir/b.txt": B},
        **{"/x y/with space": file("space\n"), "/etc/c.md": file("c\n")},
    },
    "copy wildcards": {
        **dict.fromkeys(("/t", "/u"), directory()),
        **{"/t/a.txt": A, "/t/b.txt": B, "/u/a.txt": A, "/u/b.txt": B, "/u/util.c": UTIL, "/v": file("c\n")},
    },
    "copy a link": {"/followed": MAIN},
    "add archives": {f"/{n}{path}": found for n in (1, 2, 3, 4) for path, found in PACKAGE.items()},
    "heredoc files": {"/one": file("first\n  second\n"), "/d": directory(), "/d/A": A, "/d/B": B},
    "expansions": {"/default": directory(), "/default/a.txt": A},
}


@pytest.mark.parametrize("name", EXPECTED)
def test_what_is_added(project, name):
    changes = project.changes(CASES[name])
    assert {path: found for path, found in changes.items() if not path.startswith("/5")} == EXPECTED[name]


def test_a_context_is_copied_without_what_is_ignored_and_its_links_stay_links(project):
    changes = project.changes(CASES["copy everything"])
    assert {"/all/logs/keep.log", "/all/.hidden", "/all/src/empty"} < changes.keys()
    assert not {"/all/logs/debug.log", "/all/src/lib/util.o", "/all/Dockerfile"} & changes.keys()
    assert changes["/all/src/absolute"] == ("link", 0, 0, 0o777, "/etc/passwd")
    assert (changes["/all/src/lib"], changes["/all/run.sh"][3]) == (directory(0o750), 0o755)


def test_owners_modes_parents_and_exclusions(project):
    text = """FROM base
COPY <<EOF /etc/passwd
app:x:1234:50::/:/bin/sh
EOF
COPY --chown=app --chmod=u=rwX,go= --exclude=*.c --exclude=absolute src /s
COPY --parents --chown=7 src/**/util.c src/./main.c /p/
USER app
WORKDIR /w
"""
    changes = project.changes(text)
    assert changes["/s/lib"] == directory(0o700, 1234, 50)
    assert changes["/s/lib/util.c"] == file("util\n", 0o600, 1234, 50)
    assert "/s/main.c" not in changes
    assert (changes["/p/src/lib/util.c"], changes["/p/main.c"]) == (
        file("util\n", uid=7, gid=7),
        file("main\n", uid=7, gid=7),
    )
    assert changes["/p/src/lib"] == directory(0o750, 7, 7)
    assert changes["/w"] == directory(uid=1234, gid=50)


def test_heredocs_expand_variables_unless_their_word_is_quoted(project):
    changes = project.changes("FROM base\nARG V=v\nCOPY <<A <<-'B' /\n\"$V\" \\$V\nA\n\t$V\n\tB\n")
    assert changes == {"/A": file('"v" $V\n'), "/B": file("$V\n")}


@pytest.mark.parametrize(
    "step",
    [
        "COPY ../canary /",
        "COPY src/../../canary /",
        "COPY out /",
        "COPY ou? /",
        "COPY up/canary /",
        "COPY up/can* /",
        "ADD absolute /",
        "RUN --mount=source=up,target=/m true",
        "RUN --mount=source=..,target=/m true",
        "COPY detour/can* /",
        "RUN --mount=source=detour,target=/m cat /m/canary",
    ],
)
def test_nothing_is_read_outside_the_context(project, step):
    canary = project.context.parent / "canary"
    canary.write_text("the host's")
    links = {"out": "../canary", "up": "..", "absolute": canary, "loop": "loop", "detour": "loop/../up"}
    for name, target in links.items():
        (project.context / name).symlink_to(target)
    with pytest.raises(BuildError, match=r"Dockerfile:2: .* leads out of the context"):
        project.build(f"FROM base\n{step}\n")


@pytest.mark.parametrize("name", ["Dockerfile", ".dockerignore", "Dockerfile.dockerignore"])
def test_a_file_that_is_found_by_its_name_may_not_be_a_link_out(project, name):
    (canary := project.context.parent / "canary").write_text("FROM base\n")
    link = project.write("FROM base\n") / name
    link.unlink(missing_ok=True)
    link.symlink_to(canary)
    with pytest.raises(BuildError, match="leads out of the context"):
        build(project.context)


def test_an_archive_that_begins_with_an_unsafe_path_is_not_taken_for_a_plain_file(project):
    (project.context / "up.tar").write_bytes(archives.tar(archives.file("../up")))
    with pytest.raises(BuildError, match="unsafe path"):
        project.build("FROM base\nADD up.tar /")


def test_archives_cannot_swell_a_step_past_the_size_of_an_image(project, monkeypatch):
    zeros = archives.tar(archives.file("z", bytes(600_000)))
    (project.context / "zeros.tgz").write_bytes(archives.gzipped(zeros))
    (project.context / "cut.tar").write_bytes(zeros[:2000])
    monkeypatch.setenv("ISOLATE_IMAGE_MAX_SIZE", "1MiB")
    with pytest.raises(BuildError, match="expands to more than"):  # before it comes to the last
        project.build("FROM scratch\nADD zeros.tgz zeros.tgz cut.tar /\n")


def test_an_xz_archive_may_have_several_streams_but_not_take_the_hosts_memory(project):
    whole = archives.tar(archives.file("z", b"z"), archives.file("y", b"y"))
    packed = bytearray(lzma.compress(whole[:700], preset=0) + bytes(4) + lzma.compress(whole[700:], preset=0))
    (project.context / "z.txz").write_bytes(packed)
    assert project.changes("FROM base\nADD z.txz /") == {"/z": file("z"), "/y": file("y")}
    packed[16] = 36  # the first block's dictionary is now 1 GiB
    packed[20:24] = zlib.crc32(packed[12:20]).to_bytes(4, "little")
    (project.context / "z.txz").write_bytes(packed)
    with pytest.raises(BuildError, match="256 MiB of memory"):
        project.build("FROM base\nADD z.txz /")


@pytest.mark.parametrize("step", ["COPY holes /", "ADD zeros.tar.xz /"])
def test_a_copy_ends_at_the_timeout(project, step):
    with open(project.context / "holes", "wb") as holes:
        holes.truncate(2 << 30)
    # The content of an entry of no known kind is passed over, so nothing reaches the disk.
    header = tarfile.TarInfo("odd")
    header.type, header.size = b"Z", 2 << 30
    zeros = lzma.compress(bytes(4 << 20), preset=0)
    (project.context / "zeros.tar.xz").write_bytes(lzma.compress(header.tobuf()) + zeros * 513)
    with pytest.raises(BuildError, match=r"Dockerfile:2: .* more than 0.05 s.*limits.timeout"):
        project.build(f"FROM scratch\n{step}\n", limits=Limits(timeout=0.05))


def test_the_names_in_an_archive_are_bounded(project, monkeypatch):
    monkeypatch.setenv("ISOLATE_IMAGE_MAX_SIZE", "16MiB")
    for length in 1, 200:
        entries = (archives.file("/".join(["d" * length] * 10 + [str(n)])) for n in range(100))
        (project.context / f"{length}.tar").write_bytes(archives.tar(*entries))
    project.build("FROM scratch\nADD 1.tar /\n")
    with pytest.raises(BuildError, match=r"names take more than.*ISOLATE_IMAGE_MAX_SIZE"):
        project.build("FROM scratch\nADD 200.tar /\n")


def test_a_dockerfile_cannot_name_a_path_of_the_host_as_an_image(project):
    for name in project.context.parent, "./src", "image.tar":
        for text in f"FROM {name}\n", f"FROM base\nCOPY --from={name} / /\n":
            with pytest.raises(BuildError, match=r"neither an earlier stage nor an image's name.*images tag"):
                project.build(text)


def test_links_in_an_image_or_an_archive_stay_in_the_image(project):
    outside = project.context.parent / "outside"
    outside.mkdir()
    (outside / "canary").write_text("the host's")
    entries = archives.symlink("out", str(outside)), archives.file("out/planted", b"x")
    (project.context / "links.tar").write_bytes(archives.tar(*entries))
    text = "FROM base AS first\nADD links.tar /\nCOPY a.txt /out/\nFROM base\nCOPY --from=first /out/ /got\n"
    assert project.changes(text) == {"/got": directory(), "/got/planted": file("x"), "/got/a.txt": A}
    assert os.listdir(outside) == ["canary"]


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ("COPY missing /", "there is no 'missing' in the context"),
        ("COPY logs/debug.log /", "left out by .dockerignore"),
        ("COPY --from=base /missing /", "there is no '/missing' in the image"),
        ("COPY a.txt b.txt /file", "End the destination with `/`"),
        ("COPY a.txt /etc/passwd/", "not a directory"),
        ("COPY --chown=nobody a.txt /", "the user 'nobody' is not in"),
        ("COPY a.txt /.wh.etc", "reads as a deletion"),
        ("ADD unsafe.tar /", "unsafe path"),
        ("ADD cut.tar /", "truncated"),
        ("ADD http://files.test/a /", "the build has no network"),
    ],
)
def test_a_step_that_cannot_be_done_says_why(project, step, said):
    (project.context / "unsafe.tar").write_bytes(archives.tar(archives.file("a"), archives.file("../b")))
    (project.context / "cut.tar").write_bytes(archives.tar(archives.file("a", bytes(5000)))[:2000])
    with pytest.raises(BuildError, match="Dockerfile:2: ") as caught:
        project.build(f"FROM base\n{step}\n")
    assert said in str(caught.value)


def test_contexts_stand_in_for_names(project):
    contexts = {"docker.io/library/debian:12": "base", "more": project.context / "src"}
    text = "FROM more AS tree\nFROM debian:12\nCOPY --from=more main.c /\nCOPY --from=tree /lib/util.c /\n"
    assert project.changes(text, contexts=contexts) == {"/main.c": MAIN, "/util.c": UTIL}
