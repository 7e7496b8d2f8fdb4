"""Ways to take one layer away from the `process` backend, which goes on claiming it."""

import contextlib
import functools
import marshal
import os
import tempfile

import attrs
import pytest

from isolate.backends import process
from isolate.backends.support import bundle
from isolate.backends.support.launcher import client
from isolate.backends.support.watchdog import client as watchdog
from isolate.host import lifeline
from isolate.linux import namespaces
from isolate.linux.cgroups import Cgroup
from isolate.plan.layout import Bind, Layout
from isolate.shared import landlock


class Layers:
    def __init__(self, patch, stack):
        self.patch, self._stack = patch, stack

    def guest_code(self, module, code):
        """Append `code` to one of the bundled modules, in a fork server that is the test's own."""
        load = bundle._load

        def altered(name):
            is_package, source, compiled = load(name)
            if name == f"isolate.{module}":
                source += f"\n{code}\n"
                compiled = marshal.dumps(compile(source, name, "exec"))
            return is_package, source, compiled

        self.patch.setattr(bundle, "_load", altered)
        self.patch.setattr(bundle, "pack", functools.cache(bundle.pack.__wrapped__))
        self.patch.setattr(client, "_servers", lifeline.Helpers())
        self._stack.callback(client._servers.stop)

    def directory(self):
        """One with a short path, which the guest's id can enter."""
        path = self._stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        os.chmod(path, 0o755)
        return path

    def agent(self, code):
        self.guest_code("guest.confine", code)

    def watchdog_check(self, name):
        self.guest_code("backends.support.watchdog.checks", f"Watched.{name} = lambda *arguments: iter(())")
        self.patch.setattr(watchdog, "_watchdogs", lifeline.Helpers())
        self._stack.callback(watchdog._watchdogs.stop)

    def agents_timeout(self):
        self.guest_code("guest.job", "Job._time_out = lambda self: None")

    def launch_spec(self, change):
        make = process._launch_spec
        self.patch.setattr(process, "_launch_spec", lambda *arguments: change(make(*arguments)))

    def mounts(self, change):
        """`change` takes each mount, and returns what is to be mounted instead, or None."""

        def altered(launch_spec):
            layout = launch_spec.layout
            mounts = filter(None, map(change, layout.mounts))
            return attrs.evolve(launch_spec, layout=Layout.of([*layout.entries, *mounts]))

        self.launch_spec(altered)

    def read_only(self):
        def opened(mount):
            return attrs.evolve(mount, writable=True) if isinstance(mount, Bind) and mount.granted else mount

        self.mounts(opened)

    def namespace(self, flag):
        self.patch.setattr(namespaces, "SANDBOX", namespaces.SANDBOX & ~flag)

    def network_namespace(self):
        self.namespace(namespaces.CLONE_NEWNET)
        self.guest_code("linux.namespaces", "bring_up_loopback = lambda: None")

    def landlock(self):
        self.patch.setattr(landlock, "abi", lambda: 0)

    def cgroup(self):
        """The group is made, and its limits are set, but nothing joins it."""
        self.patch.setattr(Cgroup, "open_entrances", lambda self: [])

    def storage_size(self):
        self.launch_spec(lambda launch_spec: attrs.evolve(launch_spec, storage_size=2 * 1024**3))

    def process_limit(self):
        self.guest_code("guest.workload", "limit_processes = lambda count: None")


@contextlib.contextmanager
def removing():
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        yield Layers(patch, stack)
