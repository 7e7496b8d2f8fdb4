"""What runs in the lab, as root: `python -m tests.mac.scenes MODULE:FUNCTION...`.

These are plain functions, since importing pytest alone would take much of a short boot.
"""

import os

assert os.environ.get("ISOLATE_LAB") == "1", "These load security policy, so they run only in the lab."
