"""Finding out which of the loops around an optimizer's step is the training loop.

The training loop is the innermost one that steps the same optimizer in two of its rounds. A loop
over several optimizers does not, and neither does a loop over parameters.
"""

from collections.abc import Hashable


class Rounds:
    """The rounds of one frame's loops, from the first step that it is told of."""

    def __init__(self, offset: int) -> None:
        self._offset = offset  # The offset of the frame's latest known instruction.
        self._stepped: list[Hashable] = []  # The optimizers, in the order of their steps.
        # For the offset of each running loop's head, this has the number of steps before its
        # current round.
        self._heads: dict[int, int] = {}

    def note_step(self, optimizer: Hashable, offset: int) -> None:
        self._stepped.append(optimizer)
        self._offset = offset

    def ends_training_round(self, offset: int) -> bool:
        """Note that a line begins at this offset, and tell whether it heads the training loop."""
        has_jumped_back = offset <= self._offset
        self._offset = offset
        if not has_jumped_back:
            return False
        round_start = self._heads.get(offset)
        # The loops inside this one have ended, and only those around it are still running.
        self._heads = {head: start for head, start in self._heads.items() if head < offset}
        loop_start = max(self._heads.values(), default=0)
        self._heads[offset] = len(self._stepped)
        if round_start is None:
            return False
        earlier = set(self._stepped[loop_start:round_start])
        return not earlier.isdisjoint(self._stepped[round_start:])
