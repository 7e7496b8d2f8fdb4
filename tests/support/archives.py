"""Write image archives from layers given as data. Standard library only."""

import gzip
import hashlib
import io
import json
import platform
import tarfile

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
MTIME = 1_700_000_000
OCI = "application/vnd.oci.image"


def entry(name, kind=tarfile.REGTYPE, data=b"", *, mode=0o644, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mode, info.linkname, info.mtime = kind, len(data), mode, str(target), MTIME
    return info, data


def file(name, data=b"", mode=0o644):
    return entry(name, data=data, mode=mode)


def directory(name, mode=0o755):
    return entry(name, tarfile.DIRTYPE, mode=mode)


def symlink(name, target):
    return entry(name, tarfile.SYMTYPE, target=target)


def hardlink(name, target):
    return entry(name, tarfile.LNKTYPE, target=target)


def tar(*entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def blob_name(data):
    return f"blobs/{digest(data).replace(':', '/')}"


def gzipped(data):
    return gzip.compress(data, 1, mtime=0)


def config(layers, *, env=(), architecture=ARCHITECTURE, **overrides):
    document = {
        "architecture": architecture,
        "os": "linux",
        "config": {"Env": list(env)},
        "rootfs": {"type": "layers", "diff_ids": [digest(layer) for layer in layers]},
        "history": [{"created_by": "tests"} for _ in layers],
    }
    return json.dumps(document | overrides).encode()


def add_blob(files, kind, data):
    """Put a blob among `files`, and return its descriptor."""
    files[blob_name(data)] = data
    return {"mediaType": f"{OCI}.{kind}", "digest": digest(data), "size": len(data)}


def add_manifest(files, layers, *, compress=gzipped, **settings):
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{OCI}.manifest.v1+json",
        "config": add_blob(files, "config.v1+json", config(layers, **settings)),
        "layers": [add_blob(files, "layer.v1.tar+gzip", compress(layer)) for layer in layers],
    }
    return add_blob(files, "manifest.v1+json", json.dumps(manifest).encode())


def index(*descriptors):
    document = {"schemaVersion": 2, "mediaType": f"{OCI}.index.v1+json", "manifests": descriptors}
    return json.dumps(document).encode()


def layout(files, *descriptors):
    return files | {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}', "index.json": index(*descriptors)}


def oci_files(layers, **settings):
    """The files of an OCI layout, by name."""
    files = {}
    return layout(files, add_manifest(files, layers, **settings))


def docker_files(layers, **settings):
    """The files that `docker save` wrote before Docker 25, by name."""
    document = config(layers, **settings)
    files = {f"{number}/layer.tar": layer for number, layer in enumerate(layers)}
    image = {"Config": f"{digest(document)[7:]}.json", "RepoTags": None, "Layers": list(files)}
    return files | {image["Config"]: document, "manifest.json": json.dumps([image]).encode()}


def write(path, files):
    path.write_bytes(tar(*(file(name, data) for name, data in files.items())))
    return path
