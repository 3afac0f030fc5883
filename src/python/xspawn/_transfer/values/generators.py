"""numpy's and torch's global random generators.

A worker starts from the notebook's state if the notebook seeded the generator, and otherwise has a
stream of its own. A live worker gets the state again only after another seeding, so that the
notebook's own draws do not undo an initializer's seed.
"""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from xspawn._base import imports, notices
from xspawn._stored import stored


class _Generator:
    """One library's global generator. The methods take that library's module."""

    module = ""
    cure = ""  # A warning suggests this call for seeding each task.

    def __init__(self) -> None:
        self.seedings = 0
        self._seedings_when_given = 0
        self._given: object = None  # The state that this worker got from its owner.
        # This is the number of seedings at the last check, and the generator's state then.
        self._last_seen: tuple[int, object] = 0, None

    def count_seedings(self, module: types.ModuleType) -> int:
        """Return how often the generator has been seeded in this process."""
        raise NotImplementedError

    def state(self, module: types.ModuleType) -> object:
        raise NotImplementedError

    def restore(self, module: types.ModuleType, state: object) -> None:
        raise NotImplementedError

    def read(self, module: types.ModuleType) -> "Seeding | None":
        """Return the state to send, or None if the generator has never been seeded."""
        if not self.count_seedings(module) and self._given is None:
            return None
        return Seeding(self.state(module), (self.seedings, self.seed(module)))

    def seed(self, module: types.ModuleType) -> int:
        return 0

    def write(self, module: types.ModuleType, seeding: "Seeding | None") -> None:
        if seeding is not None:
            self.restore(module, seeding.state)
            self.note_given(module, seeding)

    def note_given(self, module: types.ModuleType, seeding: "Seeding") -> None:
        """Remember that this worker has the same state as the others of its pool."""
        self._given, self._seedings_when_given = seeding.state, self.count_seedings(module)
        self._last_seen = self._seedings_when_given, self._given

    @contextlib.contextmanager
    def untouched(self) -> Iterator[None]:
        """Undo a block's seedings and draws, if the library has been imported before it."""
        module = sys.modules.get(self.module)
        if module is None or not imports.has_run(module):
            yield
            return
        self.count_seedings(module)
        state, bookkeeping = self.state(module), dict(vars(self))
        yield
        if self.state(module) != state:
            self.restore(module, state)
        self.count_seedings(module)
        vars(self).update(bookkeeping)

    def has_drawn(self) -> bool:
        """Tell whether the generator is seeded, and has been drawn from since the last call.

        Draws do not count if the worker has seeded the generator again in that time.
        """
        module, (seedings, state) = sys.modules.get(self.module), self._last_seen
        if module is None or not imports.has_run(module):
            return False
        if (seeding := self.read(module)) is None:
            return False
        self._last_seen = self.seedings, seeding.state
        return state is not None and self.seedings == seedings and seeding.state != state

    def refresh(self, module: types.ModuleType) -> None:
        """Give a fork a stream of its own, which does not count as seeded."""
        raise NotImplementedError

    def warn_if_drawn(self, pool: str) -> None:
        """Warn after a pool's task if it has drawn from the state that all workers share.

        The warning shows only once a second worker has given it too.
        """
        module, given = sys.modules.get(self.module), self._given
        if module is None or given is None:
            return
        if self.count_seedings(module) != self._seedings_when_given:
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

    def count_seedings(self, module: types.ModuleType) -> int:
        # Seeding drops the generator's seed sequence. Giving it a new one lets the next seeding
        # show.
        if (bits := module.mtrand._rand._bit_generator)._seed_seq is None:
            state = bits.state
            bits.__init__(0)
            bits.state = state
            self.seedings += 1
        return self.seedings

    def state(self, module: types.ModuleType) -> object:
        name, key, *rest = module.get_state()
        return name, key.tobytes(), *rest

    def restore(self, module: types.ModuleType, state: Any) -> None:
        name, key, *rest = state
        words = sys.modules["numpy"].frombuffer(key, "uint32")
        module.mtrand._rand.set_state((name, words, *rest))

    def refresh(self, module: types.ModuleType) -> None:
        bits = module.mtrand._rand._bit_generator
        bits.__init__()
        # This drops a normal deviate that was kept for later.
        module.mtrand._rand.set_state(bits.state)


@contextlib.contextmanager
def _without_stack_traces() -> Iterator[None]:
    """Make the traceback module format no frames during a block."""
    limit, sys.tracebacklimit = getattr(sys, "tracebacklimit", None), 0
    try:
        yield
    finally:
        if limit is None:
            del sys.tracebacklimit
        else:
            sys.tracebacklimit = limit


class _Torch(_Generator):
    module = "torch"
    cure = "torch.manual_seed(seed)"

    def __init__(self) -> None:
        super().__init__()
        self._born_with: int | None = None

    def note_birth(self, module: types.ModuleType) -> None:
        """Record the seed that torch has chosen by itself."""
        # torch draws 64 bits. A small seed is the user's, from before xspawn was loaded.
        self._born_with = seed if (seed := self.seed(module)) >= 2**32 else -1

    def seed(self, module: types.ModuleType) -> int:
        return int(module.default_generator.initial_seed())

    def count_seedings(self, module: types.ModuleType) -> int:
        """Count a change of the seed. The adapters count manual_seed and set_rng_state too."""
        if self._born_with not in (None, seed := self.seed(module)):
            self._born_with = seed
            self.seedings += 1
        return self.seedings

    def state(self, module: types.ModuleType) -> object:
        return self.seed(module), bytes(module.get_rng_state().tolist())

    def restore(self, module: types.ModuleType, state: Any) -> None:
        seed, data = state
        # This also seeds the devices' generators, whenever they start. torch formats the stack for
        # each device, which would read megabytes of source.
        with _without_stack_traces():
            module.manual_seed(seed)
        module.set_rng_state(module.frombuffer(bytearray(data), dtype=module.uint8))

    def refresh(self, module: types.ModuleType) -> None:
        module.default_generator.seed()
        self.note_birth(module)


NUMPY, TORCH = _Numpy(), _Torch()


def _queued_seeds(cuda: types.ModuleType) -> dict[str, Any]:
    """Return the seeds that wait for CUDA to start. torch keeps the last call of each sort."""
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


def read_cuda(torch: types.ModuleType) -> Seeding | None:
    """Return the seeds or states of the GPUs' generators, if the user has seeded them."""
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


def write_cuda(torch: types.ModuleType, seeding: Seeding | None) -> None:
    """Give the GPUs' generators their seeds or states, as soon as CUDA starts."""
    cuda, sent = torch.cuda, seeding.state if seeding else {}

    # `_queued_seeds` finds `sent` by its name in this function's closure.
    def apply() -> None:
        for index, generator in enumerate(cuda.default_generators):
            if state := sent.get("states", {}).get(index):
                generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
            elif "all" in sent:
                generator.manual_seed(sent["all"])
        if "current" in sent:
            cuda.default_generators[cuda.current_device()].manual_seed(sent["current"])

    # torch queues this call as a seeding, so a seeding by the worker's own code replaces it.
    if sent:
        cuda._lazy_call(apply, seed_all=True)
