"""The process that stands outside the wall of one `landlock` sandbox, and above all of its processes.

It is a fork of the fork server, so it imports lightly. It has three threads:

    lifecycle  makes the private directories, starts the agent, and in the end removes both
    syscalls   answers the system calls that the filter stops (`opening`, `attributes`, `peers`)
    quotas     holds the limits on disk and processes

It has the sandbox's uid and no capabilities. A Landlock domain of its own encloses the sandbox's, so that it
cannot be tricked into reaching the memory or descriptors of any other process.
"""
