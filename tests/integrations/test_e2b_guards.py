"""What E2B's routes refuse, and the previews of a guest's own server."""

import gzip
import socket
import sys

import e2b
import httpx
import pytest
from e2b import Sandbox
from websockets.sync.client import connect

from isolate.service.e2b import commands, filesystem
from tests.integrations.e2b_server import IMAGE, OTHER_TOKEN, server  # noqa: F401
from tests.service.serving import TOKEN
from tests.waiting import eventually

WEB_SERVER = """
import http.server, threading
from websockets.sync.server import serve

class Echo(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(201)
        self.send_header("Set-Cookie", "a=b; Domain=localhost; Path=/")
        self.send_header("Clear-Site-Data", '"*"')
        self.end_headers()
        self.wfile.write(f"{self.path}\\n{self.headers}".encode() + body)

def shout(peer):
    peer.send(peer.request.path + peer.recv().upper())
    peer.send(peer.recv())
    peer.close(4001, "enough")

threading.Thread(target=serve(shout, "127.0.0.1", 8001, subprotocols=["chat"]).serve_forever).start()
http.server.HTTPServer(("127.0.0.1", 8000), Echo).serve_forever()
"""


@pytest.fixture(scope="module")
def http(server):  # noqa: F811
    with httpx.Client(base_url=server.url, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def box(http):
    with Sandbox.create(timeout=3600) as sandbox:
        yield sandbox


def own(sandbox):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}


def test_each_route_of_a_sandbox_takes_only_its_own_token(server, http, box):  # noqa: F811
    routes = [
        *(f"POST /process.Process/{name}" for name in commands.METHODS),
        *(f"POST /filesystem.Filesystem/{name}" for name in filesystem.METHODS),
        *("GET /files", "POST /files", "GET /health", "POST /execute", "GET /contexts", "POST /contexts"),
        *("POST /contexts/python/restart", "DELETE /contexts/python"),
    ]
    with Sandbox.create(api_key=OTHER_TOKEN) as other:
        wrong = own(box) | {"X-Access-Token": other._envd_access_token, "X-API-Key": TOKEN}
        wrong["E2B-Traffic-Access-Token"] = other.traffic_access_token
        assert {http.request(*route.split(), headers=wrong).status_code for route in routes} == {401}
        with pytest.raises(e2b.SandboxNotFoundException):
            Sandbox.connect(box.sandbox_id, api_key=OTHER_TOKEN)
        assert [each.sandbox_id for each in Sandbox.list(api_key=OTHER_TOKEN).next_items()] == [
            other.sandbox_id
        ]
        with pytest.raises(e2b.RateLimitException, match="ceiling on sandboxes"):
            Sandbox.create(api_key=OTHER_TOKEN)
    viewer = {"E2b-Sandbox-Id": box.sandbox_id, "E2B-Traffic-Access-Token": box.traffic_access_token}
    assert http.post("/execute", headers=viewer).status_code == 401
    assert http.post("/v2/sandboxes", headers=own(box), json={"templateID": "base"}).status_code == 401
    assert http.get("/health", headers=own(box)).status_code == 204
    secrets = (TOKEN, OTHER_TOKEN, box._envd_access_token, box.traffic_access_token, other._envd_access_token)
    assert not [secret for secret in secrets if secret in server.log()]


def test_a_signature_is_for_one_file_one_user_and_one_operation(server, http, box):  # noqa: F811
    box.files.write("page.html", "<script></script>")
    url = httpx.URL(box.download_url("page.html", use_signature_expiration=600))
    answer = http.get(url, headers={"Sec-Fetch-Site": "cross-site"})
    assert (answer.text, answer.headers["content-disposition"]) == ("<script></script>", "attachment")
    for changed in ({"path": "other"}, {"username": "root"}, {"signature_expiration": "99999999999"}):
        assert http.get(url.copy_merge_params(changed)).status_code == 401
    assert http.post(url, content=b"").status_code == 401
    assert "expired" in http.get(box.download_url("page.html", use_signature_expiration=-1)).text
    assert url.params["signature"][3:] not in server.log()


def test_bodies_are_bounded_and_a_bad_upload_loses_nothing(http, box):
    box.files.write("kept", "whole")
    packed = own(box) | {"Content-Encoding": "gzip"}
    for body, status in (
        (gzip.compress(bytes(65 * 2**20), 1), 413),
        (gzip.compress(b"cut short")[:-3], 400),
        (gzip.compress(b"one") + b"more", 400),
    ):
        assert http.post("/files?path=kept", headers=packed, content=body).status_code == status
    box.files.write("filler", bytes(40 * 2**20))
    with pytest.raises(e2b.NotEnoughSpaceException):
        box.files.write("kept", bytes(40 * 2**20))
    assert box.files.read("kept") == "whole"
    box.files.remove("filler")
    stream = own(box) | {"Content-Type": "application/connect+json"}
    assert (
        b"invalid_argument" in http.post("/process.Process/Start", headers=stream, content=b"\0\xff").content
    )
    for fields in (
        {"timeout": "long"},
        {"timeout": -1},
        {"envVars": {"A": 1}},
        {"network": {"denyOut": ["x"]}},
    ):
        answer = http.post(
            "/v2/sandboxes", headers={"X-API-Key": TOKEN}, json={"templateID": "base", **fields}
        )
        assert (answer.status_code, answer.json()["code"]) == (400, 400)
    assert http.post("/v2/sandboxes", headers={"X-API-Key": TOKEN}, content=b"[" * 2**21).status_code == 413
    with pytest.raises(e2b.SandboxException, match="can only narrow"):
        Sandbox.create(memory_mb=1024)


def test_a_preview_is_relayed_and_its_page_cannot_drive_the_service(server, http):  # noqa: F811
    with Sandbox.create(network={"allow_public_traffic": False}) as box:
        box.files.write("web.py", WEB_SERVER)
        box.commands.run(f"{sys.executable} web.py", background=True)
        host, token = box.get_host(8000), {"E2B-Traffic-Access-Token": box.traffic_access_token}
        assert host == f"8000-{box.sandbox_id}.localhost:{server.port}"
        assert http.post("/", headers={"Host": host}).status_code == 403

        def post(path, **headers):
            return http.post(path, headers={"Host": host, **token, **headers}, content=b"x" * 300_000)

        assert eventually(lambda: post("/").status_code == 201)
        # Under the preview's name, a route of the service's is only a path of the guest's.
        answer = post("/v2/sandboxes?a=%2F", **{"X-API-Key": TOKEN, "Origin": f"http://{host}"})
        assert answer.text.startswith("/v2/sandboxes?a=%2F\n")
        assert answer.text.endswith("x" * 300_000)
        assert box.traffic_access_token not in answer.text
        assert (answer.headers["set-cookie"], answer.headers.get("clear-site-data")) == ("a=b; Path=/", None)
        for name in (f"127.0.0.1:{server.port}", box.get_host(49983)):
            page = {"Host": name, "Origin": f"http://{host}", "X-API-Key": TOKEN, **own(box)}
            assert {http.get(path, headers=page).status_code for path in ("/health", "/v2/sandboxes")} == {
                403
            }
        assert "port is not open" in post("/", Host=box.get_host(8002)).text

        with (
            socket.create_connection(("127.0.0.1", server.port)) as stream,
            connect(
                f"ws://{box.get_host(8001)}/p", sock=stream, additional_headers=token, subprotocols=["chat"]
            ) as peer,
        ):
            peer.send("text")
            peer.send(b"\xff")
            assert (peer.subprotocol, list(map(peer.recv, [60, 60]))) == ("chat", ["/pTEXT", b"\xff"])
            assert eventually(lambda: peer.close_code) == 4001
    assert post("/").status_code == 502


def test_a_build_names_no_image_that_the_server_has_not_listed(http, tmp_path):
    (tmp_path / "bin").mkdir()
    for image in (str(tmp_path), "./image.tar", "image.tar", "~", "sha256:" + "0" * 64, "localhost/tiny:2"):
        with pytest.raises(e2b.BuildException, match="does not list"):
            e2b.Template.build(e2b.Template().from_image(image), "mine")
    for change in (lambda t: t.set_user("root\nFROM /"), lambda t: t.set_envs({"A": "\nFROM /"})):
        with pytest.raises(e2b.BuildException, match=r"cannot use|not supported"):
            e2b.Template.build(change(e2b.Template().from_image(IMAGE)), "mine")
    with pytest.raises(e2b.BuildException, match="server's own templates"):
        e2b.Template.build(e2b.Template().from_image(IMAGE), "base")
    with Sandbox.create(api_key=OTHER_TOKEN), pytest.raises(e2b.RateLimitException, match="ceiling"):
        e2b.Template.build(e2b.Template().from_image(IMAGE), "mine", memory_mb=256, api_key=OTHER_TOKEN)
