"""What the host and the guest agent have to agree on. This module imports on any OS."""

# Where `install` puts packages.
PACKAGE_DIRECTORY = "/.isolate/packages"

# Beneath the home directory, where installers put programs, since /usr is read-only. The first goes ahead of
# the system's on PATH, so that a newer release takes the place of the host's.
HOME = "/home/sandbox"
PROGRAMS_AT_HOME = (".local/bin", ".gem/bin", ".cargo/bin", "go/bin")
GEMS_AT_HOME = ".gem"

# A worker's own descriptors begin above the low numbers, which scripts take for their redirections.
PRIVATE_FD = 200

# A reply holds the outputs, and a value or an error's name, message and traceback.
REPLY_PARTS = 4

# To the proxy, and through each forward. More wait in the kernel's queue.
MOST_CONNECTIONS = 256
# Names that the host is asked about at once, and its two answers.
MOST_LOOKUPS = 32
KNOWN, UNKNOWN = b"y", b"n"
# Inside, an allowed name has an address that begins with these two bytes. A gVisor checkpoint can only have
# sockets with addresses of the loopback.
STAND_IN_PREFIX = bytes([127, 19])
# A service of a stack is reached at this address, so a server that listens only on 127.0.0.1 is not.
# Its peers come from addresses that begin with the prefix, and end with their number.
SERVICE_ADDRESS, PEER_PREFIX = "127.18.0.1", "127.18.1."
# The redirect leaves alone what comes from these ports. Neither Linux nor gVisor hands them out.
UNREDIRECTED_PORTS = (12000, 15999)

# Calls of host tools that are answered at once. Further callers wait.
MAX_IN_FLIGHT = 8

# In bytes. The content of a file up to this size travels with its request, or with its answer.
SMALL_FILE = 192 * 1024

# Room for the agent to fork subreapers and file workers when the workload has used up its processes.
SPARE_PROCESSES = 16

# What root of the compartment keeps: enough to manage its files, users and processes.
ROOT_CAPABILITIES = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "NET_BIND_SERVICE": 10,
}
