"""xspawn.explain, which shows what a hand-over would send."""

import sys
from collections.abc import Iterator
from types import ModuleType

from xspawn import _core
from xspawn._notebook import history
from xspawn._notebook.scripts import secret_texts
from xspawn._notebook.tables import Table
from xspawn._transfer.definitions import kinds
from xspawn._transfer.definitions.packed import PackedValue
from xspawn._transfer.definitions.packing import Packer
from xspawn._transfer.model import registry, unsendable
from xspawn._transfer.model.registry import Record
from xspawn._transfer.modules import binding_names, initializers, settings, table
from xspawn._transfer.modules.differences import Site
from xspawn._transfer.send.capture import Capture
from xspawn._transfer.send.capture import capture as search
from xspawn._transfer.send.sender import Sender

_IN_A_STRING = "only a word in a string; it matters only if the code looks names up"


def _chain(capture: Capture, node: int) -> str:
    """Return the path of names by which the search reached a node."""
    steps: list[str] = []
    for record, name in (capture.items[step] for step in capture.graph.chain(node)):
        step = record.name if name is None else record.kind.title(record, name)
        if steps[-1:] != [step]:
            steps.append(step)
    return " → ".join(steps)


def _remark(packed: PackedValue) -> str:
    problems = [
        f"cannot be sent: {holds} ({why}). {unsendable.cure_for(holds, why)}"
        for holds, why in dict.fromkeys(packed.problems)
    ]
    shared = ["shared with the notebook"] if packed.shared or packed.descriptors else []
    return " ".join(problems or [*shared, *dict.fromkeys(packed.remarks)])


def _is_only_a_word(capture: Capture, record: Record, name: str) -> bool:
    return record is capture.main and name in capture.words and name not in capture.named


def _is_news(record: Record, name: str, packed: PackedValue) -> bool:
    """Tell whether a binding deserves a row. The internals of a function or class do not."""
    if packed.form == "absent":
        return False
    if record.kind is kinds.NAMESPACE or packed.problems:
        return True
    title = record.name if record.kind is kinds.FREE_VARIABLE else name
    return packed.form != "definition" and not title.startswith(("_", "("))


def _settings(notebook: history.History) -> Iterator[list[object]]:
    """Yield a row for each line that has changed a module, each setting and each initializer."""
    titles: dict[Site, list[str]] = {}
    for title, site in notebook.watch.ledger.listing():
        titles.setdefault(site._replace(run=0), []).append(title)
    for site, names in titles.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        yield [names[0] + more, "setting", site.place, "", "", site.text]
    for name in table.differing():
        yield [name, "setting", "", "", "", ""]
    for name in initializers.registered:
        cell = notebook.cell_of(kinds.namespace_record(vars(sys.modules["__main__"])), name)
        yield [name, "initializer", cell, "", "", "runs once in each worker"]


def _how_it_would_start() -> str:
    from xspawn._workers import choice

    made = choice.choose(choice.chosen_method())
    if made.forks:
        return (
            f"A worker that starts now is a fork, since {made.why}. It inherits everything; the "
            "table shows what a clean worker, such as a rank, would be sent."
        )
    return f"A worker that starts now is a clean one, since {made.why}."


class Explanation(Table):
    """The result of `explain`: a table with a row for each name that a worker would be given."""

    def __init__(self, fn: object) -> None:
        notebook = history.require()
        with registry.lock:
            root = Packer(lambda: "it", store=False).pack(fn)
            capture = search(Sender(), root.records)
        rows: list[list[object]] = []
        for key, packed in capture.bindings.items():
            uid, name = key
            record = registry.by_uid[uid]
            if record not in settings.records() and _is_news(record, name, packed):
                value = record.kind.read(record.target(), name)
                is_code = packed.form == "definition" or isinstance(value, (type, ModuleType))
                rows.append(
                    [
                        record.kind.title(record, name),
                        "class" if isinstance(value, type) else type(value).__name__,
                        notebook.cell_of(record, name),
                        "" if is_code or packed.problems else _core.byte_size(packed.size),
                        _chain(capture, capture.nodes[key]),
                        _IN_A_STRING if _is_only_a_word(capture, record, name) else _remark(packed),
                    ]
                )
        total = sum(
            packed.size
            for (uid, name), packed in capture.bindings.items()
            if not (uid == "places" and binding_names.is_about_import_order(name))
        )
        notes = [f"In all: {_core.byte_size(total)}.", _how_it_would_start()]
        if root.problems:
            notes.append(f"The object itself {_remark(root)}")
        notes += notebook.watch.ledger.staying(capture.uses(root.modules))
        rows += _settings(notebook)
        mask = secret_texts.mask_for(notebook)
        super().__init__(
            ["name", "type", "cell", "size", "reached through", "note"],
            [[mask(str(item)) for item in row] for row in rows],
            [mask(note) for note in notes],
        )
