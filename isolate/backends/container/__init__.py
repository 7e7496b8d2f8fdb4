"""The `container` backend: Podman or Docker builds the outer wall, and the agent an inner one.

    caller ──(attach stream)── engine ── container ── the agent's own namespaces and root
       └── reaper, which removes the container if the caller dies

An engine cannot spread one size-limited file system over several directories, show the caller's files as
the guest user's, or mount without following links. So the first process, which gets no power over the
container's mounts, enters namespaces of its own and builds the root there, as the `process` backend does.

`inside` and `image_root` run in the container, and `reaper` is also a script. Only `local` and `watch` need a
Linux host.
"""

from .backend import Container

__all__ = ["Container"]
