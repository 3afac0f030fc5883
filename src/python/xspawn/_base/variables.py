"""Changing this process's environment variables to another process's."""

import os
from collections.abc import Mapping

from xspawn._os.this import system


def assign(variables: Mapping[str, str | None]) -> None:
    """Set variables, and delete those whose value is None."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    # The C library keeps the time zone that it has read last.
    if "TZ" in variables:
        system.read_time_zone()
