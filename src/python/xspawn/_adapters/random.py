"""random: which generators nobody has seeded. Read against CPython 3.11, 3.12 and 3.14."""

from typing import Any

from xspawn._adapters.seams import needs
from xspawn._base import loading
from xspawn._base.patching import wraps
from xspawn._workers import unseeded


@needs(Random="seed setstate")
def adapt(library: Any) -> None:
    @wraps(library.Random, "seed")
    def _(original: Any, generator: Any, a: object = None, version: int = 2) -> None:
        original(generator, a, version)
        unseeded.note_seeding(generator, is_from_system=a is None)

    @wraps(library.Random, "setstate")
    def _(original: Any, generator: Any, state: object) -> None:
        original(generator, state)
        unseeded.note_seeding(generator, is_from_system=False)

    if unseeded.note_new_modules not in loading.on_end:
        loading.on_end.append(unseeded.note_new_modules)
