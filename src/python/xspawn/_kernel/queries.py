"""Completion, inspection and history. Each function turns a request's content into a reply's."""

from IPython.core.completer import provisionalcompleter, rectify_completions
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.tokenutil import token_at_cursor

from xspawn._kernel.host import Message


def _code_and_cursor(content: Message) -> tuple[str, int]:
    code, cursor = content["code"], content.get("cursor_pos")
    if not isinstance(code, str):
        raise TypeError("the request's code is not a string")
    return code, len(code) if cursor is None else cursor


def complete(shell: InteractiveShell, content: Message) -> Message:
    code, cursor = _code_and_cursor(content)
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


def inspect(shell: InteractiveShell, content: Message) -> Message:
    try:
        data = shell.object_inspect_mime(
            token_at_cursor(*_code_and_cursor(content)),
            detail_level=content.get("detail_level", 0),
            omit_sections=content.get("omit_sections", ()),
        )
    except KeyError:
        return {"found": False, "data": {}, "metadata": {}}
    if not shell.enable_html_pager:
        data.pop("text/html", None)
    return {"found": True, "data": data, "metadata": {}}


def history(shell: InteractiveShell, content: Message) -> Message:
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
    # In some answers IPython gives the present session the number 0.
    return {"history": [(session or manager.session_number, *rest) for session, *rest in rows]}
