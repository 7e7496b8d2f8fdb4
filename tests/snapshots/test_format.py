import hashlib
import io
import tarfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isolate.snapshots.archive import Defect, Member, as_text, is_name

from .files import packed, unpacked

SAMPLE = (Path(__file__).parent / "version-1.snapshot").read_bytes()
QUICK = settings(derandomize=True, max_examples=100, deadline=None, database=None)

parts = st.binary(min_size=1, max_size=120).map(as_text)
names = st.lists(parts, max_size=3).map(lambda rest: "/".join(["workdir", *rest])).filter(is_name)
ids = st.integers(0, 2**32 - 2)
facts = {"mode": st.integers(0, 0o7777), "uid": ids, "gid": ids, "modified": st.integers(-(2**63), 2**63 - 1)}
members = st.one_of(
    st.builds(Member, names, st.just("file"), size=st.integers(0, 1500), **facts),
    st.builds(Member, names, st.sampled_from(["directory", "fifo", "deleted"]), **facts),
    st.builds(Member, names, st.just("link"), target=parts.filter(lambda text: "\0" not in text), **facts),
    st.builds(Member, names, st.just("hardlink"), target=names, **facts),
)


@QUICK
@given(st.lists(members, max_size=4))
def test_what_is_written_is_read_back_by_us_and_by_tarfile(written):
    data = packed(*written)
    assert unpacked(data) == written
    with tarfile.open(fileobj=io.BytesIO(data), encoding="utf-8") as archive:
        listed = [name.removeprefix("deleted/") for name in archive.getnames()]
        digest = archive.extractfile("sha256").read()
    assert listed == ["manifest.json", *(member.name for member in written), "sha256"]
    assert digest.decode() == hashlib.sha256(data[:-1536]).hexdigest() + "\n"


@QUICK
@given(st.integers(0, len(SAMPLE) - 1), st.integers(1, 255))
def test_any_altered_byte_and_any_cut_is_refused(at, change):
    for data in (
        SAMPLE[:at] + bytes([SAMPLE[at] ^ change]) + SAMPLE[at + 1 :],
        SAMPLE[:at],
        SAMPLE + bytes([change]),
    ):
        with pytest.raises(Defect):
            unpacked(data)


def test_a_header_cannot_ask_for_much_memory():
    header = tarfile.TarInfo("big")
    header.type, header.size = tarfile.XHDTYPE, 2**32
    with pytest.raises(Defect, match="extended header"):
        unpacked(SAMPLE[:1024] + header.tobuf(tarfile.USTAR_FORMAT))
