"""A sandbox's files on the host's disk, beneath `disks` in the caller's private cache.

They take one of two forms:

- An `image` is one sparse file, whose size is the quota. It has no name once the sandbox has started, so it
  goes when the sandbox does. A microVM has it as a drive, gVisor as the backing of its tmpfs, and a root
  caller's sandbox as a loop device. The host mounts only what its own kernel alone has written.
- A `directory` has no quota. A `watchdog` measures it, and removes it once the sandbox has gone.

`place` has the folder that holds either one, and sweeps away what a killed watchdog or a power cut left.
"""
