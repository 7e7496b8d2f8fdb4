"""A Compose project: parsed in `nodes`, and put together in `project`."""
