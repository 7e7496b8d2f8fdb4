"""Choosing a backend: the default, the strongest that starts here, or one that another package installed."""
