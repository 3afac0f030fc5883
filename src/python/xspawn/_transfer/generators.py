"""numpy's and torch's global random generators.

A worker starts from the notebook's state if the notebook seeded the generator, and otherwise has a
stream of its own. A live worker gets the state again only after another seeding, so that the
notebook's own draws do not undo an initializer's seed.
"""

import sys
from typing import Any

from xspawn._base import notices
from xspawn._stored import stored


class _Generator:
    module = ""
    cure = ""

    def __init__(self) -> None:
        self.seedings = 0  # Statements that the notebook ran which look like seeding.
        self._given: Any = None

    def is_seeded(self, module: Any) -> bool:
        raise NotImplementedError

    def state(self, module: Any) -> Any:
        raise NotImplementedError

    def restore(self, module: Any, state: Any) -> None:
        raise NotImplementedError

    def was_reseeded(self, module: Any, given: Any) -> bool:
        raise NotImplementedError

    def read(self, module: Any) -> Any:
        if self._given is None and not self.is_seeded(module):
            return None
        return Seeding(self.state(module), (self.seedings, self.seed(module)))

    def seed(self, module: Any) -> int:
        return 0

    def write(self, module: Any, seeding: "Seeding | None") -> None:
        if seeding is not None:
            self.restore(module, seeding.state)
            self._given = seeding.state

    def warn_if_drawn(self, pool: str) -> None:
        """For a pool's worker after a task. The warning shows once a second worker has drawn."""
        module, given = sys.modules.get(self.module), self._given
        if given is None or self.was_reseeded(module, given) or self.state(module) == given:
            return
        notices.warn_once(
            f"same numbers {self.module} {pool}",
            f"several workers of this pool draw the same random numbers, since each starts from "
            f"the notebook's seeded {self.module} generator. "
            f"Give each task its own seed: {self.cure}.",
            quorum=2,
        )


@stored
class Seeding:
    """A generator's state. Two count as equal if they stem from the same seeding."""

    def __init__(self, state: Any, origin: object) -> None:
        self.state, self.origin = state, origin

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Seeding) and other.origin == self.origin

    __hash__ = None  # type: ignore[assignment]


class _Numpy(_Generator):
    module = "numpy.random"
    cure = "np.random.default_rng(seed)"

    def is_seeded(self, module: Any) -> bool:
        # Seeding the legacy way drops the seed sequence that the generator was born with.
        return module.mtrand._rand._bit_generator._seed_seq is None

    def state(self, module: Any) -> Any:
        name, key, *rest = module.get_state()
        return name, key.tobytes(), *rest

    def restore(self, module: Any, state: Any) -> None:
        name, key, *rest = state
        module.set_state((name, sys.modules["numpy"].frombuffer(key, "uint32"), *rest))

    def was_reseeded(self, module: Any, given: Any) -> bool:
        return self.is_seeded(module)

    def refresh(self, module: Any) -> None:
        module.mtrand._rand._bit_generator.state = module.MT19937().state


class _Torch(_Generator):
    module = "torch"
    cure = "torch.manual_seed(seed)"

    def __init__(self) -> None:
        super().__init__()
        self._born_with: int | None = None

    def note_birth(self, module: Any) -> None:
        # torch draws 64 bits. A small seed is the user's, from before xspawn was loaded.
        self._born_with = seed if (seed := self.seed(module)) >= 2**32 else -1

    def seed(self, module: Any) -> int:
        return int(module.default_generator.initial_seed())

    def is_seeded(self, module: Any) -> bool:
        return self._born_with is not None and self.seed(module) != self._born_with

    def state(self, module: Any) -> Any:
        return self.seed(module), bytes(module.get_rng_state().tolist())

    def restore(self, module: Any, state: Any) -> None:
        module.manual_seed(state[0])  # For the devices' generators, whenever they come up.
        module.set_rng_state(module.frombuffer(bytearray(state[1]), dtype=module.uint8))

    def was_reseeded(self, module: Any, given: Any) -> bool:
        return bool(self.seed(module) != given[0])

    def refresh(self, module: Any) -> None:
        module.default_generator.seed()
        self.note_birth(module)


NUMPY, TORCH = _Numpy(), _Torch()


def refresh() -> None:
    """Give a fork of a template the streams of its own that a new interpreter would have."""
    for generator in (NUMPY, TORCH):
        if generator.module in sys.modules:
            generator.refresh(sys.modules[generator.module])


def note_statement(names: tuple[str, ...]) -> None:
    everything = "seed_everything" in names or "set_seed" in names
    NUMPY.seedings += everything or ("seed" in names and "random" in names)
    TORCH.seedings += everything or "manual_seed" in names
