"""Programs that only some machines have."""

import os

import pytest


def require(found, what):
    """Skips the test without it, unless REQUIRE_ALL_TESTS is set, as it is in CI."""
    if not found:
        (pytest.fail if os.environ.get("REQUIRE_ALL_TESTS") else pytest.skip)(f"needs {what}")
    return found
