"""The adapter for ipykernel, where it is the host of the extension.

Read against ipykernel 7.2 to 7.4.
"""

from types import ModuleType
from typing import Any

from xspawn._adapters.seams import needs
from xspawn._base.patching import assign


@needs("Kernel.initialized")
def adapt_replies(kernelbase: ModuleType) -> None:
    """Send replies through the stream that waits for requests.

    From 7.0 to 7.3 a reply bypasses that stream. A request that arrives just then wakes nobody, and
    its cell never starts.
    """
    kernel = kernelbase.Kernel.initialized() and kernelbase.Kernel.instance()
    thread: Any = getattr(kernel, "shell_channel_thread", None)
    if hasattr(thread, "_shell_socket"):
        assign(thread.manager, "_shell_socket", kernel.shell_stream)
