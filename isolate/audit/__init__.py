"""`isolate audit`: what somebody else's Dockerfile, Compose project or container leaves open.

Each reader finds the settings and their places; `checks` judges them, once for all three. The input is
untrusted: nothing in it is run or fetched, and it cannot read the caller's environment.
"""
