"""Installing Python packages into a sandbox whose own network may be closed.

The host resolves and unpacks wheels, and runs none of their code. Two of these files are scripts, which
import nothing of ours: `inside` runs on the guest's Python, and `guarded_pip` on the caller's.
"""
