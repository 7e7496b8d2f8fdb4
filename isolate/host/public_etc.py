"""Which of the host's /etc is public. Whatever cannot be shown to be so is left out.

A file is public if everyone may read it, and either it is as its package shipped it, or its format has no
place for a credential. Since a company's own package may ship one, nothing in it may look like one either.
What is returned is the very bytes that were judged, so a later edit cannot slip in.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import hashlib
import os
import re
import stat
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ..shared.trees import open_regular

# These are generated, or edited as a matter of course, so no package has their digest.
_WITHOUT_CREDENTIALS = re.compile(
    r"""
      fonts/.*\.conf
    | java-[^/]*/(jvm[^/]*\.cfg | logging\.properties)
    | java-[^/]*/security/(java\.security | .*\.policy | blocked\.certs | public_suffix_list\.dat | nss\.cfg)
    | matplotlibrc | mime\.types | os-release | papersize | protocols | services
    | (ssl | pki/tls)/certs/([^/]*\.(crt | pem | \d+) | java/cacerts)
    | ca-certificates/extracted/.*\.(crt | pem)
    | sgml/([^/]*\.cat | catalog) | xml/([^/]*\.xml | catalog)
    | texmf/web2c/texmf\.cnf
    """,
    re.VERBOSE,
)
# In PEM, which a server's certificate may share with its key; in a Java key store; and in PKCS #12.
_PRIVATE_KEYS = (
    *(b"PRIVATE KEY-----", b"PRIVATE KEY BLOCK-----\n"),
    *(bytes.fromhex("2b060104012a02110101"), bytes.fromhex("2a864886f70d010c0a01")),
)
# Packages give their examples in comments. OpenSSL's `pass:insta` is the one that stands outside them.
_COMMENT = re.compile(rb"\n[ \t]*[#;].*|<!--(?s:.*?)-->")
_CREDENTIAL = re.compile(
    rb"""
      ://[^/\s:@]*:[^/\s@$]+@ | https?://[^/\s:@$]{16,}@                         # in a URL
    | (?:passw(?:or)?d | passphrase | token | secret | _auth | (?:api|access|secret)[_-]?key)
      ["']?[ \t]*[=:>][ \t]*["']? (?!pass:insta\b) [^\s"'<$]{6,} [ \t]*(?:["'<\#\r\n] | $)  # as a setting
    | authorization["']?[ \t]*[=:][ \t]*["']?(?:basic|bearer)[ ][^\s$]
    | login\s+\S+\s+password\s                                                   # as in .netrc
    """,
    re.VERBOSE,
)
_CONFFILE = re.compile(r"\n /etc/(.+) ([0-9a-f]{32})\b")
_PROGRAMS = ("/usr/", "/lib/", "/lib64/", "/bin/", "/sbin/")
_LARGEST_FILE = 4 * 1024 * 1024
# Any other failure, such as having no descriptor left, must not be remembered as "there is no such file".
_OUT_OF_REACH = (FileNotFoundError, NotADirectoryError, PermissionError)


class File(NamedTuple):
    content: bytes
    is_program: bool


def public_etc(root: str, left_out: Collection[str]) -> dict[str, File | str]:
    """By path relative to /etc: each public file, and the target of each link to one, or into /usr.

    `root` is "" for the host's own. `left_out` are paths that are not looked at. One that ends in a slash is
    a directory that is shown in another way, so links may lead into it.
    """
    siblings = _ucf_siblings(root)
    digests = _shipped_digests(root, siblings)
    found: dict[str, File | str] = {}
    links = {}
    for name, entry in _walk(f"{root}/etc", "", {name.rstrip("/") for name in left_out}):
        if entry.is_symlink():
            # Straight to its end, since the steps on the way may not be public.
            if os.path.exists(real := os.path.realpath(entry.path)):
                links[name] = real.removeprefix(root)
        elif file := _if_public(name, entry, digests.get(name, ())):
            found[name] = file
        elif name in siblings and (template := _template(name, siblings[name])):
            links[name] = template
    shown = (*_PROGRAMS, *(f"/etc/{name}" for name in left_out if name.endswith("/")))
    found |= {name: target for name, target in links.items() if target.startswith(shown)}
    places = {f"/etc/{name}" for name in found}
    places |= {path[: slash.start()] for path in places for slash in re.finditer("(?<!^)/", path)}
    return found | {name: target for name, target in links.items() if target in places}


def _walk(etc: str, directory: str, left_out: Collection[str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """All but the directories, in those that everyone may list."""
    with contextlib.suppress(*_OUT_OF_REACH):
        if ~os.stat(f"{etc}/{directory}").st_mode & (stat.S_IROTH | stat.S_IXOTH):
            return
        with os.scandir(f"{etc}/{directory}") as listing:
            entries = [entry for entry in listing if directory + entry.name not in left_out]
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(etc, f"{directory}{entry.name}/", left_out)
            else:
                yield directory + entry.name, entry


def _if_public(name: str, entry: os.DirEntry[str], digests: Collection[str]) -> File | None:
    is_harmless = _WITHOUT_CREDENTIALS.fullmatch(name)
    if not (digests or is_harmless) or not entry.is_file(follow_symlinks=False):
        return None
    try:
        with open(open_regular(entry.path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
            status = os.fstat(file.fileno())
            content = file.read(min(status.st_size, _LARGEST_FILE) + 1)
    except _OUT_OF_REACH:
        return None
    if not status.st_mode & stat.S_IROTH or len(content) > _LARGEST_FILE:
        return None
    if not is_harmless and hashlib.md5(content, usedforsecurity=False).hexdigest() not in digests:
        return None
    return None if _has_credential(content) else File(content, bool(status.st_mode & stat.S_IXOTH))


def _has_credential(content: bytes) -> bool:
    if any(key in content for key in _PRIVATE_KEYS):
        return True
    return bool(_CREDENTIAL.search(_COMMENT.sub(b"", b"\n" + content).lower()))


def _shipped_digests(root: str, siblings: Mapping[str, Mapping[str, str]]) -> dict[str, Collection[str]]:
    """What dpkg knows. By path relative to /etc: the MD5 digests that its content may have."""
    # ucf's own digest is no proof: it is taken after the administrator's answers are filled in.
    digests: dict[str, Collection[str]] = {name: files.values() for name, files in siblings.items()}
    conffiles = _CONFFILE.findall(_text(f"{root}/var/lib/dpkg/status"))
    return digests | {name: [digest] for name, digest in conffiles}


def _ucf_siblings(root: str) -> dict[str, Mapping[str, str]]:
    """For each file that ucf has installed: the paths and digests among which its template is.

    That is in the same package, or in one of its family, such as php8.2-common for php8.2-cli.
    """

    @functools.cache
    def files_of(family: str) -> dict[str, str]:
        lists = glob.glob(glob.escape(f"{root}/var/lib/dpkg/info/{family}") + "[-:.]*md5sums")
        return {f"/{line[34:]}": line[:32] for path in lists for line in _text(path).splitlines()}

    registered = re.findall(r"(?m)^(\S+)\s+/etc/(.+)$", _text(f"{root}/var/lib/ucf/registry"))
    return {name: files_of(package.partition("-")[0]) for package, name in registered}


def _template(name: str, siblings: Collection[str]) -> str | None:
    """It stands in for a file that was filled in or edited. It lies in /usr, so it shows nothing new."""
    endings = tuple(f"/{os.path.basename(name)}{suffix}" for suffix in (".ucf", ".dist", ".default"))
    found = [path for path in siblings if path.endswith(endings) and path.startswith("/usr/")]
    return found[0] if len(found) == 1 else None


def _text(path: str) -> str:
    with contextlib.suppress(*_OUT_OF_REACH), open(path, "rb") as file:
        return os.fsdecode(file.read())
    return ""
