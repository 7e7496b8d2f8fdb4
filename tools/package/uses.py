"""`python uses.py FUNCTION [ARGUMENT]` uses an installed package. It imports nothing from the checkout."""

import importlib.resources
import os
import secrets
import subprocess
import sys
import warnings

import isolate


def command(*words):
    return subprocess.check_output(["isolate", *words], text=True)


def work_in(sb):
    assert sb.run("6 * 7").check().value == 42
    sb.files.write_text("note", "hello")
    assert sb.shell("cat note").check().stdout == "hello"
    with sb.interpreter("bash") as bash:
        bash.run("word=$(cat note)").check()
        assert bash.run("echo $word").check().stdout == "hello\n"


def plain():
    assert importlib.resources.files(isolate).joinpath("py.typed").is_file()
    for backend in "landlock", "process", "gvisor":
        with isolate.Sandbox(backend) as sb:
            work_in(sb)
            assert sb.describe()
        assert command("run", "--backend", backend, "-c", "print(6 * 7)") == "42\n"
    for name in command("--help").partition("Commands:\n")[2].splitlines():
        assert command(name.split()[0], "--help").startswith("Usage:")
    for words, extra in (["serve"], "server"), (["ps"], "client"):
        refusal = subprocess.run(["isolate", *words], capture_output=True, text=True, timeout=60).stderr
        assert extra in refusal, refusal
        assert "Traceback" not in refusal, refusal


def remote_service(server_command):
    """The server comes from another environment, which has only its own extra."""
    token = secrets.token_hex(24)
    argv, env = [server_command, "serve", "--port", "0"], {**os.environ, "ISOLATE_TOKEN": token}
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stdout if line.startswith("Serving on ")).split()[-1]
            with isolate.Client(url, token=token) as client, client.sandbox(backend="process") as sb:
                work_in(sb)
        finally:
            server.terminate()
    assert server.returncode == 0


def local_service():
    os.environ["_ISOLATE_LINGER"] = "2"
    with isolate.Client() as client, client.sandbox("chat", backend="process") as sb:
        work_in(sb)
        sb.pause()
        assert command("exec", "--in", "chat", "cat", "note") == "hello"
        sb.destroy()


if __name__ == "__main__":
    assert isolate.__file__.startswith(sys.prefix), isolate.__file__
    warnings.simplefilter("ignore", isolate.WeakerIsolationWarning)
    globals()[sys.argv[1]](*sys.argv[2:])
