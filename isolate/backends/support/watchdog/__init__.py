"""Holds, by polling, the limits that no kernel holds for us, and is the last resort for deadlines.

It is a process of its own, outside both the caller and every wall, so it goes on while the caller holds the
GIL or is stopped. One serves all of a caller's sandboxes.

    caller ──(control socket: orders, and a byte for "look at your slots")── watchdog ──(signals)── sandbox
       └─────────────────(shared memory: one slot for each sandbox)─────────────┘

A call only writes to its sandbox's slot, which costs no system call. The watchdog never sees the stream, so
where the guest agent has to act, it pauses the sandbox until the caller is back to pass that on.

If the caller dies, the watchdog kills its sandboxes. If the watchdog dies, the caller does.

`client` runs in the caller, `server` in the watchdog, and `slot` and `checks` in both.
"""
