"""A package index on loopback, with wheels that the test makes."""

import hashlib
import io
import os
import zipfile


def wheel(name, version, files=None, *, requires=(), extras=(), scripts=None, tag="py3-none-any"):
    """Its file name and content. By default it has one module, which knows its version."""
    info = f"{name}-{version}.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"]
    metadata += [f"Requires-Dist: {line}\n" for line in requires] + [f"Provides-Extra: {e}\n" for e in extras]
    files = {
        **(files or {f"{name}.py": f"VERSION = {version!r}\ndef main(): print({name!r}, VERSION)\n"}),
        f"{info}/METADATA": "".join(metadata),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    if scripts:
        files[f"{info}/entry_points.txt"] = f"[console_scripts]\n{scripts}\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return f"{name}-{version}-{tag}.whl", content.getvalue(), files[f"{info}/METADATA"].encode()


class Index:
    def __init__(self, server):
        self.server = server
        self.url = f"http://127.0.0.1:{server.port}"
        self._links = {}
        server.fallback = lambda request: request.reply(status=404)

    def use(self, monkeypatch):
        """Make it the only index of the caller's pip."""
        for name in [
            name for name in os.environ if name.startswith("PIP_") or name.lower().endswith("_proxy")
        ]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
        monkeypatch.setenv("PIP_INDEX_URL", f"{self.url}/simple")

    def add(self, name, *arguments, **options):
        self.publish(name, *wheel(name, *arguments, **options))

    def publish(self, project, filename, content, metadata=None):
        routes, links = self.server.routes, self._links.setdefault(project, [])
        offer = ' data-core-metadata="true"' if metadata else ""
        links.append(
            f'<a href="/{filename}#sha256={hashlib.sha256(content).hexdigest()}"{offer}>{filename}</a>'
        )
        page = "\n".join(links).encode()
        routes[f"/simple/{project}/"] = lambda request: request.reply(page, Content_Type="text/html")
        routes[f"/{filename}"] = lambda request: request.reply(content)
        routes[f"/{filename}.metadata"] = lambda request: request.reply(metadata)

    def downloads(self):
        return [seen.path[1:] for seen in self.server.seen if seen.path.endswith(".whl")]
