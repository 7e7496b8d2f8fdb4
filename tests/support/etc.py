"""A host's /etc and package database of a test's own, with canaries wherever a credential may be."""

import hashlib
import os

from tests.host import plant

SHIPPED = {
    "tool/tool.conf": "as shipped\n",
    "tool/a name with spaces.conf": "shipped too\n",
    "tool/example.xml": "<!--\n<password>example</password>\n-->\n# token = example\ntoken = $TOKEN\n",
    "tool/deep/er/run": "#!/bin/sh\necho ran\n",
}
FROM_A_TEMPLATE = {"lang/modules/json.ini": "extension=json\n"}
GENERATED = {"fonts/local.conf": "<fontconfig/>\n", "ssl/certs/own.pem": "-----BEGIN CERTIFICATE-----\n"}
LINKS = {"lang/conf.d/20-json.ini": "../modules/json.ini"}
PUBLIC = SHIPPED | FROM_A_TEMPLATE | GENERATED | {"lang/conf.d/20-json.ini": "extension=json\n"}

_EDITED = ("maven/settings.xml", "npmrc", "java-17/net.properties", "bash.bashrc", "python3/debian_config")
_ADDED = (
    *("pip.conf", "apt/sources.list", "apt/auth.conf.d/mirror.conf", "environment", "profile.d/token.sh"),
    *("tool/added.conf", "tool/tool.conf.bak", "java-17/management/jmxremote.password"),
    *("java-17/security/keystore.jks", "ssl/certs/server.p12", "ssl/private/server.key", "fonts/notes"),
)
# As a company's own package may ship them.
_IN_A_PACKAGE = {
    "company/settings.xml": "<!-- ours -->\n<server><password>%s</password></server>\n<!-- end -->",
    "company/npmrc": "//registry.test/:_authToken=%s\r\n",
    "company/pip.conf": "[global]\nindex-url = https://build:%s@index.test/simple\n",
    "company/gemrc": ":sources:\n- https://%s@gems.test/\n",
    "company/auth.conf": "machine apt.test\nlogin build\npassword %s\n",
    "company/profile.sh": 'export SERVICE_API_KEY="%s"',
    "company/client.json": '{"client_secret": "%s", "retries": 3}',
    "company/curlrc": 'header = "Authorization: Bearer %s"\n',
    "company/signing.key": "-----BEGIN RSA PRIVATE KEY-----\n%s\n",
}


def _md5(text):
    return hashlib.md5(text.encode()).hexdigest()


def make_root(root, canary):
    """Return the paths, relative to /etc, that hold the canary. Nearly all are readable by everyone."""
    closed = {"tool/closed.conf": f"{canary} closed", "closed/open.conf": f"{canary} beneath"}
    secret = dict.fromkeys((*_EDITED, *_ADDED, "lang/answers.ini"), f"password={canary}\n") | closed
    secret["ssl/certs/server.pem"] = f"-----BEGIN PRIVATE KEY-----\n{canary}\n"
    packaged = {name: text % canary for name, text in _IN_A_PACKAGE.items()}
    secret |= packaged
    secret["ssl/certs/java/cacerts"] = f"+\x06\x01\x04\x01*\x02\x11\x01\x01{canary}"  # with a key entry
    conffiles = (
        SHIPPED
        | closed
        | packaged
        | dict.fromkeys((*_EDITED, "tool/swapped.conf", "tool/fifo"), "as shipped\n")
    )
    templates = FROM_A_TEMPLATE | {"lang/answers.ini": secret["lang/answers.ini"]}
    database = {
        "dpkg/status": "Package: tool\nStatus: install ok installed\nConffiles:\n"
        + "".join(f" /etc/{name} {_md5(text)}\n" for name, text in conffiles.items()),
        "dpkg/info/lang-common:amd64.md5sums": "".join(
            f"{_md5(text)}  usr/share/{name}\n" for name, text in FROM_A_TEMPLATE.items()
        ),
        "ucf/registry": "".join(f"lang-cli \t /etc/{name}\n" for name in templates),
        "ucf/hashfile": "".join(f"{_md5(text)}  /etc/{name}\n" for name, text in templates.items()),
    }
    plant(root / "var/lib", database)
    etc = plant(root / "etc", SHIPPED | FROM_A_TEMPLATE | GENERATED | secret)
    for path in (etc, *etc.rglob("*")):
        path.chmod(0o755 if path.is_dir() or path.name == "run" else 0o644)
    (etc / "tool/closed.conf").chmod(0o640)
    (etc / "closed").chmod(0o750)
    os.mkfifo(etc / "tool/fifo")
    (etc / "lang/conf.d").mkdir()
    (etc / "lang/conf.d").chmod(0o755)
    to_secrets = {"tool/swapped.conf": "../pip.conf", "ssl/certs/link.pem": "../private/server.key"}
    for name, target in (LINKS | to_secrets | {"tool/dangling": f"/usr/{canary}"}).items():
        (etc / name).symlink_to(target)
    return [*secret, *to_secrets]
