"""Soak each backend, and the service. It fails on any wrong answer, error, growth or stall."""

import argparse
import os
import sys
import tempfile
import warnings

from isolate import WeakerIsolationWarning

from . import sandboxes, service

# Each yields the lines of its report, with whether the line is a good one.
PARTS = {"sandboxes": sandboxes.soak, "service": service.soak}
DEFAULT = list(PARTS) if os.geteuid() else ["sandboxes"]


def main():
    epilog = "ISOLATE_TEST_BACKENDS picks the backends of the part `sandboxes`."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    parser.add_argument("part", nargs="?", choices=PARTS, help="by default both, but for root only sandboxes")
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the full counts and time")
    options, failed = parser.parse_args(), False
    warnings.simplefilter("ignore", WeakerIsolationWarning)
    with tempfile.TemporaryDirectory(prefix="soak-") as own:
        os.chmod(own, 0o1777)
        tempfile.tempdir = own
        for part in [options.part] if options.part else DEFAULT:
            for line, is_good in PARTS[part](options.scale):
                print(f"{line}{'' if is_good else '  FAILED'}", flush=True)
                failed |= not is_good
    sys.exit(failed)


if __name__ == "__main__":
    main()
