"""What an install needs to know of the guest's Python, and the two scripts that it runs.

The host resolves and unpacks wheels, and runs none of their code. The scripts import nothing of ours:
`inside` runs on the guest's Python, and `guarded_pip` on the caller's.
"""

from pathlib import Path

INSIDE = Path(__file__).with_name("inside.py")
GUARDED_PIP = Path(__file__).with_name("guarded_pip.py")
