"""numpy's and torch's global random generators.

A worker starts from the notebook's state if the notebook seeded the generator, and otherwise has a
stream of its own. A live worker gets the state again only after another seeding, so that the
notebook's own draws do not undo an initializer's seed.
"""

import sys
from typing import Any

from xspawn._base import imports, notices
from xspawn._stored import stored


class _Generator:
    module = ""
    cure = ""

    def __init__(self) -> None:
        self.seedings = 0
        self._seedings_when_given = 0
        self._given: Any = None
        self._last_seen: tuple[int, Any] = 0, None  # The number of seedings, and the state.

    def count_seedings(self, module: Any) -> int:
        raise NotImplementedError

    def state(self, module: Any) -> Any:
        raise NotImplementedError

    def restore(self, module: Any, state: Any) -> None:
        raise NotImplementedError

    def read(self, module: Any) -> Any:
        if not self.count_seedings(module) and self._given is None:
            return None
        return Seeding(self.state(module), (self.seedings, self.seed(module)))

    def seed(self, module: Any) -> int:
        return 0

    def write(self, module: Any, seeding: "Seeding | None") -> None:
        if seeding is not None:
            self.restore(module, seeding.state)
            self.note_given(module, seeding)

    def note_given(self, module: Any, seeding: "Seeding") -> None:
        """Remember that this worker has the same state as the others of its pool."""
        self._given, self._seedings_when_given = seeding.state, self.count_seedings(module)
        self._last_seen = self._seedings_when_given, self._given

    def has_drawn(self) -> bool:
        """Tell whether the generator is seeded, and has been drawn from since the last call.

        Draws do not count if the worker has seeded the generator again in that time.
        """
        module, (seedings, state) = sys.modules.get(self.module), self._last_seen
        if not imports.has_run(module) or (seeding := self.read(module)) is None:
            return False
        self._last_seen = self.seedings, seeding.state
        return state is not None and self.seedings == seedings and seeding.state != state

    def refresh(self, module: Any) -> None:
        """Give a fork a stream of its own, which does not count as seeded."""
        raise NotImplementedError

    def warn_if_drawn(self, pool: str) -> None:
        """For a pool's worker after a task. The warning shows once a second worker has drawn."""
        module, given = sys.modules.get(self.module), self._given
        if given is None or self.count_seedings(module) != self._seedings_when_given:
            return
        if self.state(module) == given:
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

    def count_seedings(self, module: Any) -> int:
        # Seeding drops the generator's seed sequence. With a new one, the next seeding shows too.
        if (bits := module.mtrand._rand._bit_generator)._seed_seq is None:
            state = bits.state
            bits.__init__(0)
            bits.state = state
            self.seedings += 1
        return self.seedings

    def state(self, module: Any) -> Any:
        name, key, *rest = module.get_state()
        return name, key.tobytes(), *rest

    def restore(self, module: Any, state: Any) -> None:
        name, key, *rest = state
        words = sys.modules["numpy"].frombuffer(key, "uint32")
        module.mtrand._rand.set_state((name, words, *rest))

    def refresh(self, module: Any) -> None:
        (bits := module.mtrand._rand._bit_generator).__init__()
        # This drops a normal deviate that was kept for later.
        module.mtrand._rand.set_state(bits.state)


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

    def count_seedings(self, module: Any) -> int:
        """Adapters count the calls of manual_seed and set_rng_state."""
        if self._born_with not in (None, seed := self.seed(module)):
            self._born_with = seed
            self.seedings += 1
        return self.seedings

    def state(self, module: Any) -> Any:
        return self.seed(module), bytes(module.get_rng_state().tolist())

    def restore(self, module: Any, state: Any) -> None:
        module.manual_seed(state[0])  # For the devices' generators, whenever they come up.
        module.set_rng_state(module.frombuffer(bytearray(state[1]), dtype=module.uint8))

    def refresh(self, module: Any) -> None:
        module.default_generator.seed()
        self.note_birth(module)


NUMPY, TORCH = _Numpy(), _Torch()


def _queued_seeds(cuda: Any) -> dict[str, Any]:
    """Until CUDA is initialised, torch keeps the last call of each sort."""
    found: dict[str, Any] = {}
    for call, _ in filter(None, cuda._lazy_seed_tracker.get_calls()):
        given = dict(zip(call.__code__.co_freevars, call.__closure__ or (), strict=True))
        if "sent" in given:
            found = dict(given["sent"].cell_contents)
        elif "seed" in given and "seed_all" in call.__qualname__:
            found = {"all": given["seed"].cell_contents}
        elif "seed" in given:
            found["current"] = given["seed"].cell_contents
    return found


def read_cuda(torch: Any) -> Seeding | None:
    cuda = torch.cuda
    if not cuda.is_initialized():
        seeds = _queued_seeds(cuda)
        return Seeding(seeds, (TORCH.seedings, repr(seeds))) if seeds else None
    given = {
        i: each for i, each in enumerate(cuda.default_generators) if each.initial_seed() < 2**32
    }
    states = {index: bytes(each.get_state().tolist()) for index, each in given.items()}
    origin = TORCH.seedings, [each.initial_seed() for each in given.values()]
    return Seeding({"states": states}, origin) if given else None


def write_cuda(torch: Any, seeding: Seeding | None) -> None:
    cuda, sent = torch.cuda, seeding.state if seeding else {}

    def apply() -> None:
        for index, generator in enumerate(cuda.default_generators):
            if state := sent.get("states", {}).get(index):
                generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
            elif "all" in sent:
                generator.manual_seed(sent["all"])
        if "current" in sent:
            cuda.default_generators[cuda.current_device()].manual_seed(sent["current"])

    if sent:  # As a seeding, it gives way to one that the worker's code makes.
        cuda._lazy_call(apply, seed_all=True)
