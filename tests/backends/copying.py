"""`process` with mounts that are not live, so that synchronising them can be tested without a VM."""

import tempfile

import attrs

from isolate.backends import Process
from isolate.guest import storage
from isolate.plan.layout import Bind, Layout

VIEW = "/.isolate/mirror"


@attrs.frozen
class Copying:
    """The copies lie on the host. Unlike in a VM, the workload can reach the writable view of them."""

    name = "copying"
    room: int = 1 << 30

    def launch(self, plan, cleanup):
        plan = plan.unpacked(cleanup)
        store = cleanup.enter_context(tempfile.TemporaryDirectory())
        storage.create(store, plan.mirror_entries(), None)
        copies = [attrs.evolve(bind, source=store + bind.path) for bind in plan.granted_binds]
        view = Bind(VIEW, store, writable=True, as_sandbox=True)
        layout = Layout.of([*plan.layout.entries, *plan.layout.mounts, *copies, view])
        guest = Process().launch(attrs.evolve(plan, layout=layout), cleanup)
        return attrs.evolve(guest, plan=plan, setup={**guest.setup, "mirror": VIEW}, mirror_size=self.room)
