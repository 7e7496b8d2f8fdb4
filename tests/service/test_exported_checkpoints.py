"""A microVM's checkpoint in a directory. No VM runs: the files stand for what Firecracker writes."""

import attrs
import pytest

from isolate import SnapshotError
from isolate.backends import Firecracker
from isolate.backends.firecracker import mirror, spec
from isolate.backends.firecracker.vmm import Parts, Saved
from isolate.backends.support.checkpoint_files import CheckpointFiles
from isolate.plan.layout import Bind
from isolate.shared import plain
from tests.host import plant


def test_it_comes_back_whole_unless_a_disk_that_it_shares_has_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOLATE_CACHE", str(tmp_path / "cache"))
    written = plant(tmp_path / "vmm", {"root": "", "program": ""})
    (kept := tmp_path / "kept").mkdir()
    parts = Parts(
        program=str(written / "program"),
        jailer=None,
        size=spec.Size(2, 128),
        drives=[Bind("layer0", str(written / "root"), False), Bind("storage", "/gone", False, writable=True)],
        room=mirror.Room(4096, 8),
        is_current=bool,
    )
    saved = Saved(
        parts, CheckpointFiles.imported(plant(tmp_path / "own", {"memory": "pages", "storage": "files"})), 5.0
    )
    facts = plain.decode(plain.encode(saved.export(kept)))
    saved.discard()
    back = Firecracker().import_checkpoint(kept, facts)
    assert (attrs.evolve(back.parts, is_current=bool), back.reply_timeout) == (parts, 5.0)
    assert sorted(back.saved_files.binds()) == ["memory", "storage"]
    back.discard()
    assert (kept / "memory").read_text() == "pages"
    (written / "root").write_text("built anew")
    with pytest.raises(SnapshotError, match="has changed"):
        Firecracker().import_checkpoint(kept, facts)
