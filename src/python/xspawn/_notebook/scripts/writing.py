"""xspawn.export: from the function to the files, of which none is touched unless all can be."""

import ast
import contextlib
import json
import os
import tempfile
from pathlib import Path

from IPython.display import display

from xspawn import _core
from xspawn._errors import NotExported
from xspawn._notebook import history
from xspawn._notebook.scripts import checking, command_line
from xspawn._notebook.scripts.plan import Plan
from xspawn._notebook.scripts.script import Script
from xspawn._notebook.tables import Table

_VERSION = (
    1  # Of a receipt: {"version", "digests": {path: digest}}. One that is lost costs a question.
)


def _receipt_of(path: Path) -> Path:
    """It is not kept in the script, where each change would show twice."""
    name = _core.digest(os.fsencode(path))
    return Path(_core.jobs_folder()).with_name("exports") / f"{name}.json"


def _written_before(path: Path) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        receipt = json.loads(_receipt_of(path).read_bytes())
        return dict(receipt["digests"]) if receipt["version"] == _VERSION else {}
    return {}


def _digest(path: Path, data: bytes) -> str:
    """git may have changed a script's line ends."""
    return _core.digest(data.replace(b"\r\n", b"\n") if path.suffix == ".py" else data)


def _check(script: Script, path: Path, plan: Plan) -> None:
    # Beside the real one, since it finds its neighbours by its own place.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as folder:
        draft = Path(folder, path.name)
        text = script.text.replace("(__file__).parent /", "(__file__).parent.parent /")
        draft.write_text(text, encoding="utf-8")
        (saved := draft.with_name(script.folder.name)).mkdir()
        for name, data in script.files.items():
            (saved / name).write_bytes(data)
        names = [name for name, (way, _) in plan.ways.items() if way != "definition"]
        for name in checking.compare(draft, plan.values, names):
            raise plan.refuse(
                name, "the script's statements give another value than the notebook has"
            )


def _write(path: Path, files: dict[Path, bytes], overwrite: bool) -> None:
    before = _written_before(path)
    digests = {str(file): _digest(file, data) for file, data in files.items()}
    for file in (each for each in files if each.exists() and not overwrite):
        if _digest(file, file.read_bytes()) not in (before.get(str(file)), digests[str(file)]):
            how = (
                "has been edited since it was exported"
                if str(file) in before
                else "exists, and export did not write it"
            )
            raise FileExistsError(f"{file} {how}. Choose another name, or pass overwrite=True.")
    drafts = {file: file.with_name(f".{file.name}.draft") for file in files}
    try:
        for file, data in files.items():
            file.parent.mkdir(exist_ok=True)
            drafts[file].write_bytes(data)
        for file, draft in drafts.items():
            with contextlib.suppress(FileNotFoundError):
                draft.chmod(file.stat().st_mode)
            draft.replace(file)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        for old in map(Path, before.keys() - digests.keys()):
            if old.exists() and _digest(old, old.read_bytes()) == before[str(old)]:
                old.unlink()
    with contextlib.suppress(OSError):
        _receipt_of(path).parent.mkdir(0o700, parents=True, exist_ok=True)
        _receipt_of(path).write_text(json.dumps({"version": _VERSION, "digests": digests}))


def export(fn: object, given: str | os.PathLike[str], overwrite: bool, check: bool) -> Path:
    notebook, path = history.require(), Path(given).expanduser().resolve()
    scope = notebook.namespace.target()
    names = [name for name, value in scope.items() if value is fn and name[0] != "_"]
    if not callable(fn) or isinstance(fn, type) or not names:
        raise TypeError(
            f"export takes a function that the notebook has under a name, not {fn!r:.80}"
        )
    if path.suffix.lower() != ".py" or path.is_dir():
        raise ValueError(f"export writes a .py file, and {given} is none")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent}")
    name = next((each for each in names if each == getattr(fn, "__name__", "")), names[0])
    last = command_line.last_arguments(notebook.log, name, fn)
    last = {key: node for key, node in last.items() if getattr(node, "id", name) in scope}
    plan = Plan(notebook, [name, *(node.id for node in last.values() if type(node) is ast.Name)])
    script = Script(plan, name, path, last)
    if path.stem in script.packages:
        raise NotExported(f"{path.name} would hide the module {path.stem}, which it imports.")
    if check:
        _check(script, path, plan)
    files = {script.folder / file: data for file, data in script.files.items()}
    _write(path, {**files, path: script.text.encode()}, overwrite)
    rows = [
        [key, notebook.cell_of(notebook.namespace, key), way, remark]
        for key, (way, remark) in sorted(plan.ways.items())
        if way != "definition"
    ]
    notes = [
        f"Wrote {path.name}" + f", and {script.folder.name}/" * bool(files) + ".",
        *script.notes,
    ]
    notes += [
        f"`{key}` is `{ast.unparse(node)}` unless you give it, as in the latest call."
        for key, node in last.items()
    ]
    display(Table(["name", "cell", "comes from", "note"], rows, notes))
    return path
