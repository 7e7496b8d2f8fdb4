"""The parsers that we wrote, under arbitrary input: briefly in CI, and at length in `nox -s fuzz`."""
