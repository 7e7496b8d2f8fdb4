"""The languages of `Sandbox.interpreter`, and what is sent in to run each: `inside.py`, and a driver."""
