"""Run one module of CPython's tests, and write each case's outcome as it ends. It needs nothing of ours.

regrtest's own report is lost if the module crashes, and capturing output for it breaks test_socket.
"""

import faulthandler
import importlib
import json
import sys
import unittest

# A network namespace does not hold VSOCK sockets. The other waits for ever unless the suite is installed.
NEVER = ("VSOCK", "test_4_daemon_threads")


class Recorder(unittest.TestResult):
    def __init__(self, report):
        super().__init__()
        self._report = report

    def _write(self, test, outcome):
        print(json.dumps([test.id().removeprefix("test."), outcome]), file=self._report, flush=True)

    def addSuccess(self, test):
        self._write(test, "passed")

    def addSkip(self, test, reason):
        self._write(test, f"skipped: {reason}")

    def addError(self, test, error):
        self._write(test, f"failed: {error[0].__name__}: {error[1]}"[:1000])

    addFailure = addError

    def addSubTest(self, test, subtest, error):
        if error:
            self.addError(test, error)


def cases_of(suite):
    for member in suite:
        yield from cases_of(member) if isinstance(member, unittest.TestSuite) else [member]


def main(report, seconds, module, *wanted):
    from test import support

    # As under regrtest with no `--use`: tests that need a resource, such as the network, are skipped.
    support.use_resources, support.verbose = [], 0
    faulthandler.dump_traceback_later(float(seconds), exit=True)
    suite = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(f"test.{module}"))
    cases = [case for case in cases_of(suite) if not any(word in case.id() for word in NEVER)]
    chosen = [case for case in cases if not wanted or case.id().removeprefix("test.") in wanted]
    with open(report, "w") as file:
        unittest.TestSuite(chosen).run(Recorder(file))


if __name__ == "__main__":
    main(*sys.argv[1:])
