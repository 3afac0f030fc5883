"""Completion, inspection and history: from a request's content to its reply's."""

from typing import Any

from IPython.core.completer import provisionalcompleter, rectify_completions
from IPython.utils.tokenutil import token_at_cursor

from xspawn._kernel.host import Message


def _place(content: Message) -> tuple[str, int]:
    code, cursor = content["code"], content.get("cursor_pos")
    if not isinstance(code, str):
        raise TypeError("the request's code is not a string")
    return code, len(code) if cursor is None else cursor


def complete(shell: Any, content: Message) -> Message:
    code, cursor = _place(content)
    with provisionalcompleter():
        found = list(rectify_completions(code, shell.Completer.completions(code, cursor)))
    # JupyterLab takes its icons and signatures from these.
    fields = "start", "end", "text", "type", "signature"
    details = [{field: getattr(each, field) for field in fields} for each in found]
    return {
        "matches": [each.text for each in found],
        "cursor_start": found[0].start if found else cursor,
        "cursor_end": found[0].end if found else cursor,
        "metadata": {"_jupyter_types_experimental": details},
    }


def inspect(shell: Any, content: Message) -> Message:
    try:
        data = shell.object_inspect_mime(
            token_at_cursor(*_place(content)),
            detail_level=content.get("detail_level", 0),
            omit_sections=content.get("omit_sections", ()),
        )
    except KeyError:
        return {"found": False, "data": {}, "metadata": {}}
    if not shell.enable_html_pager:
        data.pop("text/html", None)
    return {"found": True, "data": data, "metadata": {}}


def history(shell: Any, content: Message) -> Message:
    manager, get = shell.history_manager, content.get
    form = {"raw": get("raw", True), "output": get("output", False)}
    match content["hist_access_type"]:
        case "tail":
            rows = manager.get_tail(get("n", 10), include_latest=True, **form)
        case "range":
            rows = manager.get_range(get("session", 0), get("start", 0), get("stop"), **form)
        case "search":
            rows = manager.search(
                get("pattern", "*"), n=get("n"), unique=get("unique", False), **form
            )
        case _:
            rows = []
    # IPython calls the present session 0 in some answers.
    return {"history": [(session or manager.session_number, *rest) for session, *rest in rows]}
