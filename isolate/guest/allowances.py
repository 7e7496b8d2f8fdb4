"""What the agent keeps for itself. The host checks it against these, on any OS."""

# Room for the agent to fork keepers and file workers when the workload has used up its processes.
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
