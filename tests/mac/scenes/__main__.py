import os
import pkgutil
import subprocess
import sys
from pathlib import Path

is_root = os.geteuid() == 0
if is_root:
    Path("/proc/sys/kernel/printk_ratelimit").write_text("0")  # keep every denial, to explain a failure
try:
    for scene in sys.argv[1:]:
        pkgutil.resolve_name(f"{__package__}.{scene}")()
        print(f"{scene} passed", flush=True)
except Exception:
    if is_root:
        denials = "dmesg | grep -E 'DENIED|avc: ' | cut -d: -f4- | sed -E 's/ pid=[0-9]+//' | sort -u"
        subprocess.run(denials, shell=True)
    raise
