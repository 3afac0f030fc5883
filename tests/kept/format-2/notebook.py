"""The cell that the package beside this file was extracted from."""

import calendar
import contextvars
import decimal
import mimetypes
import os
import types

mimetypes.add_type("text/x-ours", ".ours")
calendar.setfirstweekday(6)
decimal.getcontext().prec = 5
unit = contextvars.ContextVar("unit", default="m")
unit.set("km")
made = types.ModuleType("made")
made.SCALE = 3
nothing = open(os.devnull)  # noqa: SIM115


class Wrapper:
    def __getattr__(self, name):
        return getattr(self.rows, name)


wrapper = Wrapper()
wrapper.rows = list(range(1000))
numbers = {8, 0, 16}


def summary():
    return [
        mimetypes.guess_type("a.ours")[0],
        calendar.firstweekday(),
        str(decimal.Decimal(1) / 3),
        unit.get(),
        made.SCALE,
        nothing.read(),
        wrapper.index(7),
        sorted(numbers),
    ]
