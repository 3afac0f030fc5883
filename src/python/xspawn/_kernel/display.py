"""IPython's displays and results, as messages."""

from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher

from xspawn._kernel.host import Message
from xspawn._workers import displays


class Displays(displays.Publisher, DisplayPublisher):  # type: ignore[misc]
    def send(self, kind: str, content: Message) -> None:
        self._validate_data(content.get("data", {}), content.get("metadata"))
        self.shell.kernel.output.publish(kind, content)


class Results(DisplayHook):  # type: ignore[misc]
    is_formatting = False

    def compute_format_data(self, result: object) -> Any:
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
