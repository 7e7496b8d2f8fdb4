"""An image as plain data, read from an OCI archive with none of the product's code."""

import hashlib
import json
import posixpath
import tarfile


def read_archive(path):
    """Its files, by path, as (kind, uid, gid, mode, content or target); and its config."""
    with tarfile.open(path) as outer:

        def blob(descriptor):
            return outer.extractfile(f"blobs/{descriptor['digest'].replace(':', '/')}")

        manifest = json.load(blob(json.load(outer.extractfile("index.json"))["manifests"][0]))
        files = {}
        for layer in manifest["layers"]:
            apply_layer(files, blob(layer))
        return files, json.load(blob(manifest["config"]))


def apply_layer(files, stream):
    with tarfile.open(fileobj=stream) as layer:
        members = [(posixpath.normpath("/" + member.name), member) for member in layer]
        for path, member in members:
            directory, name = posixpath.split(path)
            if name == ".wh..wh..opq":
                _remove_beneath(files, directory)
            elif (
                not member.isdir()
                and files.pop(gone := posixpath.join(directory, name.removeprefix(".wh.")), "-")[0]
                == "directory"
            ):
                _remove_beneath(files, gone)
        for path, member in members:
            if path.strip("/") and "/.wh." not in path:
                files[path] = (
                    files[posixpath.normpath("/" + member.linkname)]
                    if member.islnk()
                    else _file(layer, member)
                )


def _remove_beneath(files, directory):
    for path in [path for path in files if path.startswith(f"{directory}/")]:
        del files[path]


def _file(layer, member):
    if member.issym():
        return "link", member.uid, member.gid, 0o777, member.linkname
    content = layer.extractfile(member).read() if member.isreg() else b""
    shown = content.decode(errors="replace") if len(content) < 200 else hashlib.sha256(content).hexdigest()
    return "file" if member.isreg() else "directory", member.uid, member.gid, member.mode & 0o7777, shown
