import hashlib
import json
import os

from isolate.describe.tables import as_html, as_text
from isolate.profiles.seccomp import oci_profile
from tests.backends import require
from tests.cli.command import isolate


def test_describe_prints_a_table_json_and_the_profile(tmp_path):
    flags = ["--backend", require("process"), "--syscalls", "strict", "--mount", f"{tmp_path}:/out:rw"]
    report = json.loads(
        isolate("describe", *flags, "--json", env=os.environ | {"TMPDIR": str(tmp_path)}).stdout
    )
    exported = isolate("describe", *flags, "--seccomp").stdout
    assert json.loads(exported) == oci_profile("strict", forbid_setid=True) == report["seccomp"]["profile"]
    assert hashlib.sha256(exported).hexdigest() == report["seccomp"]["sha256"]
    assert {"rw_mounts", "temporary_files"} <= report["not_covered"].keys()
    assert b"/out: rw from" in isolate("describe", *flags).stdout


def test_a_required_layer_that_is_missing_is_an_error():
    done = isolate("describe", "--backend", require("process"), "--require", "vm")
    assert (done.returncode, done.stdout) == (125, b"")
    assert b"backend='firecracker'" in done.stderr


def test_a_table_fits_the_terminal_and_carries_no_markup_or_control_codes(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    rows = [("name", "text"), ("<b>\x1b[2J", "word " * 30)]
    assert max(map(len, as_text(rows).splitlines())) <= 40
    assert as_text(rows).count("word") == 30
    assert "\x1b" not in as_text(rows) + as_html(rows)
    assert "<b>" not in as_html(rows)
