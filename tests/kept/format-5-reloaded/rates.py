"""The local module that was reloaded."""

RATE = 2
