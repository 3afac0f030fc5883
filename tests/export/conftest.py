"""The fixture that the tests of export share."""

import pytest


@pytest.fixture
def book(start_kernel):
    return start_kernel("import xspawn")
