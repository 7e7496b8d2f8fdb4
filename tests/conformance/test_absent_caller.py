"""Limits hold whatever the caller does. Each load is bounded, in case its limit fails."""

import json
import os
import signal
import time

from tests import host
from tests.waiting import eventually, seconds, time_to_get_going

# The code waits a moment, so that its caller has stopped before it passes any limit.
SCENE = """
import json, signal, threading, time, warnings
from tests.conformance.test_limits import BURN
warnings.simplefilter("ignore", WeakerIsolationWarning)
soon, gap = json.loads(input())
HOG = '''
held = []
while len(held) < 50:
    held.append(b"x" * (8 << 20))
    print(8 * len(held), flush=True)
    time.sleep(0.01)
'''
small, slow = Sandbox(backend, limits=Limits(memory="128MiB")), Sandbox(backend, limits=Limits(cpus=0.25))
plain, brief = Sandbox(backend), Sandbox(backend, limits=Limits(lifetime=2 * soon))
for sandbox in small, slow, plain, brief:
    sandbox.run("import time")
calls = {
    "memory": lambda: small.run("time.sleep(0.3)" + HOG),
    "cpus": lambda: slow.run("time.sleep(0.3)" + BURN, variables={"duration": soon, "gap": gap}),
    "late": lambda: plain.shell(f"sleep {1.5 * soon}; echo late", timeout=soon),
    "in time": lambda: plain.run("time.sleep(0.3)", timeout=soon),
    "lifetime": lambda: brief.shell("sleep 300"),
}
pids, results = list(brief.describe().host_pids), {}
threads = [threading.Thread(target=lambda n=n: results.update({n: calls[n]().to_dict()})) for n in calls]
for thread in threads:
    thread.start()
print(json.dumps(pids))
time.sleep(0.1)
os.kill(os.getpid(), signal.SIGSTOP)
for thread in threads:
    thread.join()
print(json.dumps([results, [sandbox.alive for sandbox in (small, slow, plain, brief)]]))
for sandbox in small, slow, plain, brief:
    sandbox.close()
"""


def test_limits_hold_while_the_caller_is_stopped(backend, sb):
    soon = max(2 * time_to_get_going(sb), seconds(1.5))
    with host.caller(backend, SCENE) as caller:
        print(json.dumps([soon, min(seconds(0.0003), 0.005)]), file=caller.stdin, flush=True)
        pids = json.loads(caller.stdout.readline())
        assert eventually(lambda: host.status(caller.pid)["State"][0] == "T")
        time.sleep(1.6 * soon)
        assert eventually(lambda: not any(map(host.is_running, pids)))
        os.kill(caller.pid, signal.SIGCONT)
        results, alive = json.loads(caller.communicate(timeout=seconds(100))[0])
    assert {name: result["reason"] for name, result in results.items()} == {
        "memory": "memory",
        "cpus": "exit",
        "late": "timeout",
        "in time": "exit",
        "lifetime": "timeout",
    }
    assert int(results["memory"]["stdout"].split()[-1]) < 400
    assert results["cpus"]["value"] < 0.5
    assert results["late"]["stdout"] == ""
    assert alive == [True, True, True, False]


def test_a_default_timeout_for_sockets_has_no_effect(backend):
    """With 0, whatever socket took it up fails at once."""
    script = """
        import socket
        for timeout in 0, 0.001, 60:
            socket.setdefaulttimeout(timeout)
            with Sandbox(backend) as sb:
                print(sb.run("6 * 7").value)
    """
    assert host.output_of(backend, script) == "42\n" * 3
