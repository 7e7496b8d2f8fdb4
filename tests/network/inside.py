"""Speaking to the proxy from inside, byte for byte."""

PRELUDE = """
import os, socket, ssl, threading, time
def proxy():
    return socket.create_connection(("127.0.0.1", int(os.environ["HTTPS_PROXY"].rpartition(":")[2])), 20)
def tunnel(entry):
    s = proxy()
    s.sendall(f"CONNECT {entry} HTTP/1.1\\r\\nHost: {entry}\\r\\n\\r\\n".encode())
    assert b" 200 " in s.recv(39)
    return s
def say(s, data):
    with s:
        s.sendall(data)
        return s.makefile("rb").read()
"""


def cell(sb, code, **variables):
    return sb.run(PRELUDE + code, variables=variables)


def ask(sb, data):
    """Send `data`, and read until the proxy closes."""
    return cell(sb, "say(proxy(), data)", data=data.encode() if isinstance(data, str) else data).check()


def get(url, *headers, host=None):
    lines = [f"GET {url} HTTP/1.1", f"Host: {host or url.split('/')[2]}", *headers]
    return "".join(f"{line}\r\n" for line in lines) + "\r\n"


def reasons(result):
    return [(denial.host, denial.reason) for denial in result.denials]
