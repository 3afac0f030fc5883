"""The random generators that imports have made and nobody has seeded.

A new interpreter would have other streams in them, so every fork, of a template or of its owner,
seeds them again. A generator that the notebook has made is a value, and keeps its state.
"""

import itertools
import random
import sys
import weakref
from types import ModuleType
from typing import TYPE_CHECKING

from xspawn import _core
from xspawn._base import loading, weak
from xspawn._base.arrivals import Arrivals
from xspawn._transfer.modules import opaque

if TYPE_CHECKING:
    import numpy

_seed = random.Random.seed
_standard = weakref.WeakValueDictionary[int, random.Random]()  # The keys are addresses.
_numpys: list[tuple[str, str]] = []  # This has the module and the name of each numpy generator.
_unsearched = Arrivals()
# These are the numpy bit generators that a template has found.
_in_template: "list[numpy.random.BitGenerator]" = []


def note_seeding(generator: random.Random, is_from_system: bool) -> None:
    """Record a seeding. A generator counts as unseeded if the system seeded it in an import."""
    opaque.note_seeding(generator, is_seeded=not is_from_system)
    if not is_from_system:
        _standard.pop(id(generator), None)
    elif loading.under_way():
        _standard[id(generator)] = generator


def note_new_modules(_: object = None) -> None:
    """Find numpy's generators among the globals of the modules that have just been imported."""
    if loading.under_way():
        return
    new = _unsearched.take()
    numpy = sys.modules.get("numpy.random")
    if not (numpy and hasattr(numpy, "Generator")):
        return  # No module can have made a numpy generator yet.
    for name, module in new.items():
        if type(module) is type(sys) and not name.startswith(("numpy.", "__main__")):
            values = vars(module)
            for found in _core.instances_among([*values.values()], _numpy_types(numpy)):
                _numpys.extend((name, key) for key, value in [*values.items()] if value is found)


def _numpy_types(numpy: ModuleType) -> tuple[type, ...]:
    return numpy.Generator, numpy.RandomState


def find_all() -> None:
    """Search all objects for numpy's unseeded generators. Only a template has the time for that."""
    if numpy := sys.modules.get("numpy.random"):
        found = _core.all_instances((numpy.BitGenerator,))
        # A clone's search misses the objects on which the template before it has called
        # `gc.freeze`.
        unseeded = filter(opaque.is_seeded_by_the_system, found)
        _in_template.extend(bits for bits in unseeded if bits not in _in_template)


def refresh() -> None:
    """Seed all the known unseeded generators from the system again."""
    for generator in weak.values(_standard):
        _seed(generator)
    numpy = sys.modules.get("numpy.random")
    named = [getattr(sys.modules.get(module), name, None) for module, name in _numpys]
    generators = _core.instances_among(named, _numpy_types(numpy)) if named and numpy else []
    in_modules = filter(
        opaque.is_seeded_by_the_system, (each._bit_generator for each in generators)
    )
    for bits in itertools.chain(_in_template, in_modules):
        # Once a worker is running, _transfer/values/generators.py handles numpy's global generator.
        if _in_template or not numpy or bits is not numpy.mtrand._rand._bit_generator:
            bits.__init__()
    _in_template.clear()
