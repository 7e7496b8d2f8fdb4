"""The agent that runs as PID 1 in every sandbox, and what it starts.

    agent ─┬─ interpreter          runs cells, and keeps their state
           ├─ subreaper ─ command  one command at a time, so that a timeout finds all that it started
           └─ file worker          one for each user's small file operations, and one for each large one

It imports nothing of ours but `isolate.shared`, whose note on imports holds here too.
"""
