"""The `landlock` backend, for hosts that forbid user namespaces.

    caller ── fork server ── supervisor ══╗ Landlock, seccomp ╔═ agent ── workload

The sandbox shares the host's files, processes and network, so each is shut by a rule instead: Landlock's,
or those of `profiles/landlock.toml`. The supervisor stands in for what a namespace would do by itself.
"""

from .backend import Landlock

__all__ = ["Landlock"]
