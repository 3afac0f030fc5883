"""The interface of the kernel's C++ side."""

from collections.abc import Sequence
from typing import Any, Protocol

Message = dict[str, Any]


class Host(Protocol):
    """The object that kernel/interpreter.cpp provides. A fork of the kernel must not call it.

    A `parent` is a request's header, as JSON.
    """

    relay: object
    log: int  # A descriptor for the Jupyter server's log.
    breakpoints_file: str  # See kernel/debugger.hpp.

    def file_of_cell(self, code: str) -> str:
        """Return the file name by which the debugger knows a cell."""

    def route(self, parent: str, is_batch: bool) -> None:
        """Give the output pipes and new workers to this request.

        A batch runner's request also gets what still comes for that runner's earlier requests.
        """

    def write(self, parent: str, stream: str, text: bytes) -> None:
        """Print for a request that the pipes do not belong to."""

    def publish(
        self, parent: str, kind: str, content: str, metadata: str, buffers: Sequence[bytes]
    ) -> None: ...

    def ask(self, prompt: bytes, password: bool) -> str:
        """Show a prompt, and return its id."""

    def answer(self, prompt_id: str) -> str | None:
        """Return the user's answer, or None if it has not come yet."""
