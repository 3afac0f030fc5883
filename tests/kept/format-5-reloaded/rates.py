"""The local module that was reloaded."""

RATE = 1 + 1
