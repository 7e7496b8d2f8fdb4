"""Dockerfiles that between them use every instruction. tools/compat builds each with buildah too.

`base` is the BusyBox test image, with the accounts of `ACCOUNTS`.
"""

import bz2
import gzip
import lzma
import os
from pathlib import Path

from tests.support import archives
from tests.support.built import owned

ACCOUNTS = (
    "RUN echo app:x:1234:50::/home/app:/bin/sh >> /etc/passwd"
    " && printf 'staff:x:50:\\ndb:x:70:app\\n' >> /etc/group\n"
)
SECRET = "a secret of the test's own"
ARGS = {"GIVEN": "by the caller"}
_ALIAS = owned(archives.hardlink("pkg/alias", "pkg/tool"), 70, 50)
_ALIAS[0].mode = 0o4755
_ARCHIVE = archives.tar(
    archives.directory("pkg", 0o750),
    owned(archives.file("pkg/tool", b"tool", 0o4755), 70, 50),
    _ALIAS,
    archives.symlink("pkg/link", "tool"),
)
_FILES = {
    "a.txt": b"a\n",
    "b.txt": b"b\n",
    "c.md": b"c\n",
    "with space": b"space\n",
    ".hidden": b"hidden\n",
    "run.sh": b"#!/bin/sh\necho ran > /ran\n",
    "src/main.c": b"main\n",
    "src/lib/util.c": b"util\n",
    "src/lib/util.o": b"object\n",
    "logs/debug.log": b"debug\n",
    "logs/keep.log": b"keep\n",
    "packed/plain.tar": _ARCHIVE,
    "packed/gzip.tgz": gzip.compress(_ARCHIVE, mtime=0),
    "packed/bzip2.tar.bz2": bz2.compress(_ARCHIVE),
    "packed/xz": lzma.compress(_ARCHIVE),
    "packed/text.gz": gzip.compress(b"no archive", mtime=0),
    ".dockerignore": b"# a comment\n**/*.o\n/logs\n!logs/keep.log\nDockerfile\n",
}


def write_context(folder):
    folder = Path(folder)
    for name, content in _FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        (folder / name).chmod(0o755 if name == "run.sh" else 0o644)
    (folder / "src/empty").mkdir()
    (folder / "src/lib").chmod(0o750)
    (folder / "src/link").symlink_to("main.c")
    (folder / "src/absolute").symlink_to("/etc/passwd")
    (folder / "shortcut").symlink_to("src/main.c")
    os.link(folder / "src/main.c", folder / "src/same.c")
    return folder


CASES = {
    "only from": "FROM base\n",
    "scratch": 'FROM scratch\nCOPY a.txt /\nCMD ["/a.txt"]\n',
    "run in scratch": (
        "FROM scratch\nCOPY --from=base /bin/busybox /busybox\n"
        'RUN ["/busybox", "sh", "-c", "echo made > /made"]\n'
    ),
    "run forms": 'FROM base\nRUN echo shell $HOME > /shell\nRUN ["touch", "/exec $HOME"]\nRUN true\n',
    "run changes": (
        "FROM base\nRUN mkdir -p /d/e /gone/deep && echo 1 > /d/e/f && echo 2 > /gone/deep/g"
        " && ln /d/e/f /d/hard"
        " && ln -s e/f /d/soft\nRUN rm -r /gone /bin/yes && mv /d/e /d/moved && echo 3 >> /d/moved/f\n"
    ),
    "run changes kinds": (
        "FROM base\nRUN mkdir /one /again && touch /one/x /two /again/old && ln -s one /three\n"
        "RUN rm -r /one /two /three /again && touch /one && mkdir /two /three /again && touch /again/new\n"
        "RUN ls -R /one /two /three /again > /seen\n"
    ),
    "run owners and modes": (
        "FROM base\nRUN touch /s /none && chown 70:50 /s && chmod 6755 /s && chmod 0 /none"
        " && mkdir -m 1730 /t"
        " && ln -s s /l && chown -h 9:9 /l\nRUN chown 5:6 /t"
        " && stat -c '%n %u:%g %a' /s /none /t /l > /seen\n"
    ),
    "run keeps tmp": "FROM base\nRUN echo kept > /tmp/kept\nRUN cp /tmp/kept /etc/copy\n",
    "run with odd names": "FROM base\nRUN touch '/a b' /é \"/$(printf 'x%.0s' $(seq 200))\"\n",
    "copy files": (
        'FROM base\nCOPY a.txt /one\nCOPY a.txt b.txt /new/dir/\nCOPY ["with space", "/x y/"]\n'
        "COPY c.md /etc\n"
    ),
    "copy directories": "FROM base\nCOPY src /s\nCOPY src/lib/ /s/lib2/\nCOPY src/lib /etc/\n",
    "copy wildcards": "FROM base\nCOPY *.txt /t/\nCOPY [ab].tx? src/*/*.c /u/\nCOPY c.* /v\n",
    "copy everything": "FROM base\nCOPY . /all\n",
    "copy a link": "FROM base\nCOPY shortcut /followed\n",
    "copy through a link": (
        "FROM base\nRUN mkdir /real && ln -s /real /alias\nCOPY a.txt /alias/\nCOPY src/lib /alias/sub\n"
    ),
    "copy over": (
        "FROM base\nCOPY run.sh /f\nCOPY a.txt /f\nRUN mkdir -m 700 /d && touch /d/old\nCOPY src/lib /d\n"
    ),
    "copy chown": (
        f"FROM base\n{ACCOUNTS}COPY --chown=app:db a.txt /n/a\nCOPY --chown=7:8 src /m/s\n"
        "COPY --chown=app b.txt /b\nCOPY --chown=9 c.md /c\n"
    ),
    "copy chmod": "FROM base\nCOPY --chmod=600 a.txt /a\nCOPY --chmod=0711 src/lib/util.c run.sh /etc/\n",
    "copy exclude": "FROM base\nCOPY --exclude=*.md --exclude=**/*.c . /some\n",
    "copy parents": "FROM base\nCOPY --parents src/main.c a.txt /p/\nCOPY --parents src/./lib/util.c /q/\n",
    "copy link flag": "FROM base\nCOPY --link a.txt /linked/a\nRUN cp /linked/a /b\n",
    "copy from stages": (
        "FROM base AS One\nRUN mkdir -p /out/sub && echo 1 > /out/sub/f && chown 5:6 /out/sub/f"
        " && chmod 4750 /out/sub/f\n"
        "FROM base\nRUN echo 2 > /two\n"
        "FROM base\nCOPY --from=One /out /o\nCOPY --from=1 two /\nCOPY --from=0 --chown=1:2 /out/*/f /g\n"
    ),
    "copy from an image": "FROM scratch\nCOPY --from=base /etc/ /e/\n",
    "stage on a stage": (
        "FROM base AS parent\nENV A=1\nWORKDIR /w\nRUN echo parent > f\nFROM parent AS child\n"
        "RUN echo $A >> f\n"
        "FROM parent\nCOPY --from=child /w/f child\nCOPY --from=parent /w/f parent\n"
    ),
    "unused stage": "FROM base AS unused\nRUN exit 1\nFROM base\nRUN touch /used\n",
    "add files": (
        "FROM base\nADD a.txt src /added/\nADD --chown=3:4 --chmod=640 b.txt /b\nADD packed/text.gz /\n"
    ),
    "add archives": (
        "FROM base\nADD packed/plain.tar /1\nADD packed/gzip.tgz /2/\nADD packed/bzip2.tar.bz2 /3/\n"
        "ADD packed/xz /4/\nCOPY packed/plain.tar /5/\n"
    ),
    "heredoc scripts": (
        "FROM base\nRUN <<EOF\necho one > /1\necho two >> /1\nEOF\n"
        'RUN <<EOF\n#!/bin/awk -f\nBEGIN { print "awk" > "/2" }\nEOF\n'
    ),
    "heredoc input": "FROM base\nENV V=v\nRUN cat <<A > /a && cat <<'B' > /b\n$V\nA\n$V\nB\n",
    "heredoc files": "FROM base\nCOPY <<EOF /one\nfirst\n  second\nEOF\nCOPY <<A <<B /d/\na\nA\nb\nB\n",
    "arg scopes": (
        "ARG IMAGE=base\nARG OUTER=outer\nFROM $IMAGE\nRUN echo [$OUTER] > /before\nARG OUTER\n"
        "ARG GIVEN=default\n"
        "ARG BOTH=$OUTER-2\nRUN echo $OUTER $GIVEN $BOTH > /after\nENV KEPT=$BOTH\n"
    ),
    "platform args": "FROM base\nARG TARGETARCH\nARG TARGETOS\nRUN echo $TARGETOS $TARGETARCH > /p\n",
    "env": (
        'FROM base\nENV A=1 B="two words" C=a\\ b\nENV OLD the old form\nENV A=2 D=$A PATH=/opt:$PATH\n'
        'RUN echo "$A|$B|$C|$D|$OLD|$PATH|$PYTHONPATH|$LANG" > /env\n'
    ),
    "expansions": (
        "FROM base\nENV F=a.txt EMPTY=\nENV A=${NONE:-default} B=${F:+set} C=${EMPTY:-e} D='$F' E=\\$F\n"
        "COPY ${F} /$A/\n"
    ),
    "workdir": ("FROM base\nWORKDIR /a\nWORKDIR b/../c\nRUN pwd > here\nCOPY a.txt .\nCOPY b.txt ../up\n"),
    "user": (
        f"FROM base\n{ACCOUNTS}RUN mkdir -m 777 /o\nUSER app\nRUN (id -u; id -g; echo $HOME) > /o/app\n"
        "COPY a.txt /o/\n"
        "USER app:db\nRUN touch /o/group\nUSER 77:78\nRUN touch /o/bare\nUSER 79\nRUN touch /o/alone\n"
        "USER app\n"
    ),
    "workdir of a user": f"FROM base\n{ACCOUNTS}USER app\nWORKDIR /mine\nRUN touch f\n",
    "commands": 'FROM base\nENTRYPOINT ["echo", "a"]\nCMD b c\n',
    "entry point drops the command": 'FROM base AS parent\nCMD ["old"]\nFROM parent\nENTRYPOINT echo new\n',
    "shell": 'FROM base\nSHELL ["/bin/env", "S=set", "sh", "-c"]\nRUN echo $S > /s\n',
    "metadata": (
        'FROM base\nMAINTAINER Some One\nLABEL a=1 "b.c"="two words"\nLABEL a=2\nARG P=53\n'
        "EXPOSE 80 $P/udp 7000\nSTOPSIGNAL SIGQUIT\n"
    ),
    "volume": 'FROM base\nRUN mkdir /v /w /x && touch /v/f\nVOLUME /v /w\nVOLUME ["/x"]\n',
    "healthcheck": (
        "FROM base\n"
        "HEALTHCHECK --interval=1m30s --timeout=500ms --start-period=2s --retries=4 CMD test -e /up\n"
    ),
    "healthcheck forms": 'FROM base AS parent\nHEALTHCHECK CMD ["true"]\nFROM parent\nHEALTHCHECK NONE\n',
    "onbuild recorded": "FROM base\nONBUILD RUN touch /later\nONBUILD COPY a.txt /\n",
    "onbuild fired": (
        "FROM base AS parent\nONBUILD COPY a.txt /\nONBUILD RUN cp /a.txt /b\nFROM parent\nRUN cp /b /c\n"
    ),
    "bind mounts": (
        "FROM base AS other\nRUN mkdir /o && echo other > /o/f\nFROM base\n"
        "RUN --mount=type=bind,source=src,target=/m cp /m/main.c /1 && ! touch /m/new\n"
        "RUN --mount=from=other,source=/o,target=/m,rw cp /m/f /2 && touch /m/new\n"
        "RUN --mount=type=bind,source=a.txt,target=/file cp /file /3\n"
    ),
    "cache mount": (
        "FROM base\nRUN --mount=type=cache,target=/cache echo kept > /cache/f\n"
        "RUN --mount=type=cache,target=/cache cp /cache/f /f\n"
    ),
    "secret mounts": (
        "FROM base\nRUN --mount=type=secret,id=token wc -c < /run/secrets/token > /1\n"
        "RUN --mount=type=secret,id=token,target=/t,mode=0440,uid=5 stat -c '%a %u' /t > /2\n"
    ),
    "tmpfs mount": "FROM base\nRUN --mount=type=tmpfs,target=/tmp touch /tmp/gone /stays\n",
    "no network": "FROM base\nRUN --network=none touch /offline\n",
    "layout": (
        "# syntax=docker/dockerfile:1\n\n  from base\n# a comment\nrun echo one \\\n  # another\n"
        "  two > /f\nRUN echo '#' no comment >> /f\n"
    ),
    "escape": "# escape=`\nFROM base\nRUN echo one `\n  two > /f\n",
}

# Here buildah 1.43 departs from Docker, which we follow. It makes no last WORKDIR, runs CMD in /bin/sh
# whatever the SHELL, keeps a range of ports whole, and in ENV takes a backslash for an escape.
UNLIKE_BUILDAH = """# escape=`
FROM base
SHELL ["/bin/ash", "-c"]
CMD run
EXPOSE 7000-7001
ENV W=C:\\dir
WORKDIR /last
"""
