"""What the host and the guest both import: the protocol, directory trees, /proc and the C library.

This package and `isolate.guest` are shipped into the sandbox, where each import delays the start. They
use only the lightest parts of the standard library (not even `typing`), and run on Python 3.8 or later,
since an image brings its own interpreter.
"""


class Violation(Exception):
    """The peer sent something that the protocol does not allow."""
