"""IPython's displays and results, as messages."""

import threading
from collections.abc import Callable

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher

from xspawn._kernel.host import Message
from xspawn._workers import displays

_Hook = Callable[[Message], Message | None]


class _ThreadsHooks(threading.local):
    def __init__(self) -> None:
        self.hooks: list[_Hook] = []


class Displays(displays.Publisher, DisplayPublisher):  # type: ignore[misc]
    """The display publisher. It also has the hooks of ipykernel's, which widget libraries use."""

    _of_thread = _ThreadsHooks()

    @property
    def parent_header(self) -> Message:
        return dict(self.shell.get_parent().get("header", {}))

    def set_parent(self, parent: Message) -> None:
        self.shell.set_parent(parent)

    def register_hook(self, hook: _Hook) -> None:
        """Pass this thread's messages through a hook, which returns None to drop one."""
        self._of_thread.hooks.append(hook)

    def unregister_hook(self, hook: _Hook) -> bool:
        is_registered = hook in self._of_thread.hooks
        if is_registered:
            self._of_thread.hooks.remove(hook)
        return is_registered

    def send(self, kind: str, content: Message) -> None:
        self._validate_data(content.get("data", {}), content.get("metadata"))
        message: Message = {
            "header": {"msg_type": kind},
            "msg_type": kind,
            "parent_header": self.parent_header,
            "metadata": {},
            "content": content,
        }
        for hook in self._of_thread.hooks:
            passed_on = hook(message)
            if passed_on is None:
                return
            message = passed_on
        self.shell.kernel.output.publish(kind, message["content"], message["metadata"])


class Results(DisplayHook):  # type: ignore[misc]
    """The display hook, which publishes a cell's last value as its `execute_result`."""

    is_formatting = False

    def compute_format_data(self, result: object) -> object:
        self.is_formatting = True
        try:
            return super().compute_format_data(result)
        finally:
            self.is_formatting = False

    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: Message, md_dict: Message | None = None) -> None:
        content = {"data": format_dict, "metadata": md_dict or {}}
        self.shell.kernel.output.publish(
            "execute_result", {**content, "execution_count": self.prompt_count}
        )

    def finish_displayhook(self) -> None:
        self._is_active = False
