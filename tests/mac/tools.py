"""Debian's AppArmor and SELinux tools, only unpacked: installing them would load profiles on the host."""

import bz2
import subprocess
from pathlib import Path

from tools.lab import debian

# The lab's shares cannot hold labels, so all of them get the one that /usr has by default.
_SHARES = '(genfscon 9p "/" (system_u object_r usr_t ((s0) (s0))))'
# The lab's first process is never a login, so it may become one. One more type is permissive.
_LAB = """
(allow kernel_t self (process (setcurrent)))
(allow kernel_t unconfined_t (process (dyntransition)))
(type lax_t)
(roletype unconfined_r lax_t)
(typeattributeset domain (lax_t))
(typepermissive lax_t)
(allow unconfined_t lax_t (process (dyntransition)))
"""


def apparmor() -> Path:
    return debian.unpacked("apparmor")


def selinux_policy(module: str, folder: Path) -> Path:
    """Debian's whole policy with `module` in it, compiled as `semodule` would."""
    converter = debian.unpacked("policycoreutils") / "usr/libexec/selinux/hll/pp"

    def convert(tree: Path) -> None:
        for packed in tree.glob("usr/share/selinux/default/*.pp.bz2"):
            with open(tree / packed.name.replace(".pp.bz2", ".cil"), "wb") as file:
                subprocess.run(
                    [converter], input=bz2.decompress(packed.read_bytes()), stdout=file, check=True
                )

    modules = sorted(debian.unpacked("selinux-policy-default", convert).glob("*.cil"))
    (folder / "isolate.cil").write_text(module)
    (folder / "lab.cil").write_text(_SHARES + _LAB)
    compiler = debian.unpacked("secilc") / "usr/bin/secilc"
    options = ["--mls=true", "--disable-neverallow", "--output=policy", "--filecontext=/dev/null"]
    subprocess.run([compiler, *options, *modules, "isolate.cil", "lab.cil"], cwd=folder, check=True)
    return folder / "policy"
