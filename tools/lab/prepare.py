"""`python -m tools.lab.prepare` fetches and builds what boots need, so that several can start at once."""

import sys

from . import debian, environment, firecracker
from .kernel import Kernel
from .plan import LabError

if __name__ == "__main__":
    try:
        debian.install_missing(systemd=False)
        Kernel()
        firecracker.prepare(environment.find_interpreter(None))
    except LabError as error:
        sys.exit(f"lab: {error}")
