"""The `%%isolate` magic, and the Jupyter kernel."""
