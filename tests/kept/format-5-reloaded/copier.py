"""The local module that was not reloaded."""

from rates import RATE
