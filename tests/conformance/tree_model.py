"""Random trees, as a mapping of path to `Node`, and what each operation should make of one.

Hard links share a node. Nothing here uses isolate's own code for trees or patterns.
"""

import copy
import dataclasses
import os
import posixpath
import zlib

NAMES = ["a", "b", "c", ".env", "k.pem", "é \n", "\udcff", "-x", "n" * 250]
FILE_MODES = [0o644, 0o600, 0o755, 0o444, 0o400, 0o666, 0o777, 0o705, 0o654]
DIRECTORY_MODES = [0o755, 0o755, 0o700, 0o555, 0o500, 0o777, 0o1777, 0o751]

# It runs on both sides, and for a moment opens what its owner has shut.
OBSERVE = """
import os, stat, zlib
def observe(top):
    found, firsts = {}, {}
    def visit(path):
        real = os.path.join(top, path)
        status = os.lstat(real)
        mode = stat.S_IMODE(status.st_mode)
        if stat.S_ISLNK(status.st_mode):
            found[path] = "link", os.readlink(real)
        elif stat.S_ISFIFO(status.st_mode):
            found[path] = ("fifo",)
        else:
            needed = 0o500 if stat.S_ISDIR(status.st_mode) else 0o400
            if ~mode & needed:
                os.chmod(real, mode | needed)
            if stat.S_ISDIR(status.st_mode):
                found[path] = "directory", mode
                for name in sorted(os.listdir(real)):
                    visit(os.path.join(path, name))
            else:
                with open(real, "rb") as file:
                    facts = mode, zlib.crc32(file.read()), status.st_mtime_ns
                found[path] = "file", *facts, firsts.setdefault(status.st_ino, path)
            if ~mode & needed:
                os.chmod(real, mode)
    for name in sorted(os.listdir(top)):
        visit(name)
    return found
"""


def observe(top):
    exec(OBSERVE, names := {})
    return names["observe"](str(top))


@dataclasses.dataclass(eq=False)
class Node:
    kind: str
    mode: int = 0
    data: bytes = b""
    modified: int = 0
    target: str = ""


def expected(tree):
    """What `observe` should find."""
    found, firsts = {}, {}
    for path in sorted(tree, key=lambda path: path.split("/")):
        node = tree[path]
        found[path] = {
            "file": ("file", node.mode, zlib.crc32(node.data), node.modified, firsts.setdefault(node, path)),
            "directory": ("directory", node.mode),
            "link": ("link", node.target),
            "fifo": ("fifo",),
        }[node.kind]
    return found


def above(path):
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]


def without(tree, paths):
    return {path: node for path, node in tree.items() if paths.isdisjoint((path, *above(path)))}


def of_kind(tree, *kinds):
    return [path for path, node in tree.items() if node.kind in kinds]


def _new_path(rng, tree, directories):
    path = posixpath.join(rng.choice(["", *directories]), rng.choice(NAMES))
    return None if path in tree or path.count("/") > 4 else path


def _new_file(rng):
    data = rng.randbytes(rng.choice([0, 1, 100, 100, 5000, 300_000]))
    return Node("file", rng.choice(FILE_MODES), data, rng.randrange(10**9, 10**18))


def _new_link(rng, tree, path):
    inside = [posixpath.relpath(f"/{other}", posixpath.dirname(f"/{path}")) for other in tree]
    return Node("link", target=rng.choice([*inside, "absent", "/absent", "../" * 8 + "absent"]))


def random_tree(rng):
    tree = {}
    for _ in range(40):
        path = _new_path(rng, tree, of_kind(tree, "directory"))
        kind = rng.choice(["file"] * 4 + ["directory"] * 3 + ["link", "hard link", "hard link", "fifo"])
        if path and kind == "hard link" and of_kind(tree, "file"):
            tree[path] = tree[rng.choice(of_kind(tree, "file"))]
        elif path and kind in ("directory", "fifo"):
            tree[path] = Node(kind, rng.choice(DIRECTORY_MODES))
        elif path:
            tree[path] = _new_link(rng, tree, path) if kind == "link" else _new_file(rng)
    return tree


def build(top, tree):
    top.mkdir()
    firsts = {}
    for path, node in tree.items():
        if node.kind == "directory":
            (top / path).mkdir()
        elif node.kind == "link":
            (top / path).symlink_to(node.target)
        elif node.kind == "fifo":
            os.mkfifo(top / path)
        elif firsts.setdefault(node, path) != path:
            os.link(top / firsts[node], top / path)
        else:
            (top / path).write_bytes(node.data)
            os.utime(top / path, ns=(node.modified, node.modified))
    for path in of_kind(tree, "file", "directory"):
        (top / path).chmod(tree[path].mode)
    return top


def random_exclusions(rng, tree):
    """Patterns, and every path that they should hide."""
    name, literal = rng.choice(NAMES[:5]), rng.choice(list(tree))
    named = {path for path in tree if path == literal or posixpath.basename(path) == name}
    hidden = set()
    for path in named:
        while path in tree and tree[path].kind == "link":
            path = posixpath.normpath(posixpath.join(posixpath.dirname(path), tree[path].target))
        if path == ".":
            return [], set()
        hidden |= {path} & tree.keys()
    files = {tree[path] for path in tree.keys() - without(tree, hidden).keys() if tree[path].kind == "file"}
    return [f"**/{name}", literal], hidden | {path for path in tree if tree[path] in files}


def copied(tree):
    return copy.deepcopy(without(tree, set(of_kind(tree, "fifo"))))


def downloaded(tree, umask):
    outward = {p for p in of_kind(tree, "link") if (tree[p].target + "/").count("../") > p.count("/")}
    outward |= {path for path in of_kind(tree, "link") if tree[path].target.startswith("/")}
    tree = copied(without(tree, outward))
    for node in set(tree.values()):
        node.mode = (node.mode & 0o777 | 0o700 * (node.kind == "directory")) & ~umask
    return tree


def is_readable(tree):
    needed = {"file": 0o400, "directory": 0o500}
    return not any(~node.mode & needed.get(node.kind, 0) for node in tree.values())


def edit(rng, tree):
    """Change the tree at random. Return Python that does the same in the working directory."""

    def has(path, rights):
        steps = [(step, 0o100) for step in above(path)] + [(path, rights)] * bool(path)
        return not any(~tree[step].mode & needed for step, needed in steps)

    lines = ["import os, pathlib"]
    for _ in range(15):
        new = _new_path(rng, tree, [path for path in of_kind(tree, "directory") if has(path, 0o300)])
        movable = [path for path in tree if has(posixpath.dirname(path), 0o300)]
        old = rng.choice(movable) if movable else None
        action = rng.choice(["create", "mkdir", "symlink", "link", "write", "chmod", "remove", "rename"])
        node, beneath = tree.get(old), [path for path in tree if old in above(path)]
        kind = node and node.kind
        if action in ("create", "write") and (path := new if action == "create" else old):
            if action == "write" and not (kind == "file" and has(old, 0o200)):
                continue
            fresh = _new_file(rng)
            node = tree.setdefault(path, fresh)
            node.data, node.modified = fresh.data[:5000], fresh.modified
            lines += [f"pathlib.Path({path!r}).write_bytes({node.data!r}); os.chmod({path!r}, {node.mode})"]
            lines += [f"os.utime({path!r}, ns=(0, {node.modified}))"]
        elif action == "mkdir" and new:
            tree[new] = Node("directory", rng.choice(DIRECTORY_MODES))
            lines += [f"os.mkdir({new!r}); os.chmod({new!r}, {tree[new].mode})"]
        elif action == "symlink" and new:
            tree[new] = _new_link(rng, tree, new)
            lines += [f"os.symlink({tree[new].target!r}, {new!r})"]
        elif action == "link" and new and kind == "file" and has(old, 0o600):
            tree[new] = node
            lines += [f"os.link({old!r}, {new!r})"]
        elif action == "chmod" and kind in ("file", "directory"):
            node.mode = rng.choice([0, 0o300, *(FILE_MODES if kind == "file" else DIRECTORY_MODES)])
            lines += [f"os.chmod({old!r}, {node.mode})"]
        elif action == "remove" and node and not beneath:
            del tree[old]
            lines += [f"os.{'rmdir' if kind == 'directory' else 'unlink'}({old!r})"]
        elif action == "rename" and node and new and old not in above(new):
            if kind == "directory" and not has(old, 0o200):
                continue
            for path in (old, *beneath):
                tree[new + path[len(old) :]] = tree.pop(path)
            lines += [f"os.rename({old!r}, {new!r})"]
    return "\n".join(lines)
