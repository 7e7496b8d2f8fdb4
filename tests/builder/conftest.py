from tests.builder.project import cache, project  # noqa: F401
