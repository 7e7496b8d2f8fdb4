"""These checks lie outside tests/, so they borrow its fixtures."""

from tests.conftest import backend, make  # noqa: F401
