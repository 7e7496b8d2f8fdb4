"""Files on disk: what they add to a start, and how near to the host's speed a build runs on them."""

import functools
import io
import os
import subprocess
import tarfile
import tempfile
from pathlib import Path

from isolate import Limits, Mount, Sandbox
from isolate.host.paths import cache_directory

from .measure import Row, benchmark, in_turns
from .peers import open_run_close

_BUILD = "mkdir tree && cd tree && tar xf {archive} && cc -O1 *.c -o main && ./main && cd .. && rm -r tree"
_UNITS, _HEADERS = 40, 2000


@benchmark
def disk_start():
    who = "a user" if os.geteuid() else "root"
    for backend, count in ("process", 100), ("gvisor", 10):
        plain = functools.partial(open_run_close, backend)
        on_disk = functools.partial(plain, storage="disk", limits=Limits(disk="10GiB"))
        ours, peer = in_turns(on_disk, plain, count=count)
        yield Row(f"Open, run and close on disk, `{backend}`, as {who}", ours, "in memory", peer, 1.5)


def _sources():
    for number in range(_HEADERS):
        yield f"include/{number % 50}/{number}.h", f"#define STEP_{number} {number}\n" + "/* text */\n" * 400
    for unit in range(_UNITS):
        mine = range(unit, _HEADERS, _UNITS)
        lines = ["#include <stdio.h>", *(f'#include "include/{n % 50}/{n}.h"' for n in mine)]
        lines += (f"int step_{n}(int x) {{ return x < 2 ? x : step_{n}(x - 1) + STEP_{n}; }}" for n in mine)
        yield f"unit{unit}.c", "\n".join(lines)
    yield "main.c", '#include <stdio.h>\nint step_41(int);\nint main() { printf("%d", step_41(2)); }'


@benchmark
def disk_build():
    with tempfile.TemporaryDirectory(dir=cache_directory()) as host, tempfile.TemporaryDirectory() as shown:
        archive = Path(shown, "sources.tar")
        with tarfile.open(archive, "w") as packed:
            for name, text in _sources():
                member = tarfile.TarInfo(name)
                member.size = len(text)
                packed.addfile(member, io.BytesIO(text.encode()))
        script = _BUILD.format(archive=archive)

        def outside():
            assert subprocess.check_output(script, shell=True, cwd=host) == b"42"

        with Sandbox("process", storage="disk", mounts=[Mount(shown)]) as sb:

            def inside():
                assert sb.shell(script).check().stdout == "42"

            ours, peer = in_turns(inside, outside, count=5)
    yield Row("Unpack and compile a source tree on disk, `process`", ours, "the host", peer, 1.15)
