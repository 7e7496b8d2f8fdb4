"""Install from a built wheel and from a git URL, plain and with extras, and use each as an ordinary user.

The wheel has the working files, and the URL the last commit. Root does the installing, since the ordinary
user may be unable to read pip's settings.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import urllib.parse
import zipfile
from pathlib import Path

from uv import find_uv_bin

from tools.runner import SYSTEM_PATH, account, say, venvs

PYTHON = venvs.SYSTEM_PYTHON if os.geteuid() == 0 else sys.executable


def built_wheel(folder):
    """It is built from the source archive, so that a file which either leaves out is missed."""
    subprocess.run([find_uv_bin(), "build", "--quiet", f"--out-dir={folder}"], check=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    if different := packed ^ {name for name in account.working_files() if name.startswith("isolate/")}:
        sys.exit(f"The wheel and the checkout differ in these files: {', '.join(sorted(different))}")
    return wheel


def install(venv, extras, url):
    requirement = f"isolate-sandbox[{extras}] @ {url}"
    say(f"Installing {requirement}")
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", f"--python={venv}", "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "-qq", requirement], check=True)


def use(venv, *arguments):
    """Run `uses.py` with a new home, and nothing else from this environment."""
    with tempfile.TemporaryDirectory() as home:
        script, identity = shutil.copy(Path(__file__).with_name("uses.py"), home), {}
        if os.geteuid() == 0:
            user = account.account()
            identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            os.chown(home, user.pw_uid, user.pw_gid)
        env = {"HOME": home, "PATH": f"{venv}/bin:{SYSTEM_PATH}"}
        subprocess.run([venv / "bin/python", script, *arguments], cwd=home, env=env, check=True, **identity)


def check(url, folder):
    plain, server, client = (folder / name for name in ("plain", "server", "client"))
    install(plain, "", url)
    use(plain, "plain")
    install(server, "server", url)
    install(client, "client", url)
    use(client, "remote_service", server / "bin/isolate")
    install(client, "client,server", url)
    use(client, "local_service")


def main():
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="package-") as name:
        (folder := Path(name)).chmod(0o755)
        check(built_wheel(folder / "dist").as_uri(), folder / "wheel")
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
        # An older pip refuses a git URL that names no host.
        check(f"git+file://localhost{urllib.parse.quote(os.getcwd())}@{commit}", folder / "git")
    say("Each install works")


if __name__ == "__main__":
    main()
