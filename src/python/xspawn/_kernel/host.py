"""What the C++ side of the kernel offers."""

from collections.abc import Sequence
from typing import Any, Protocol

Message = dict[str, Any]


class Host(Protocol):
    """A `parent` is a request's header, as JSON. A fork of the kernel may call none of these."""

    relay: object
    log: int  # A descriptor for the Jupyter server's log.
    breakpoints_file: str  # See kernel/debugger.hpp.

    def file_of_cell(self, code: str) -> str:
        """The name by which the debugger knows a cell."""

    def route(self, parent: str, is_batch: bool) -> None:
        """From now on, the output pipes and new workers belong to this request. If it is a batch
        runner's, so does what still comes for that runner's earlier ones."""

    def write(self, parent: str, stream: str, text: bytes) -> None:
        """Print for a request that the pipes do not belong to."""

    def publish(
        self, parent: str, kind: str, content: str, metadata: str, buffers: Sequence[bytes]
    ) -> None: ...

    def ask(self, prompt: bytes, password: bool) -> str:
        """Show a prompt, and return its id."""

    def answer(self, prompt_id: str) -> str | None:
        """The user's answer, if it has come."""
