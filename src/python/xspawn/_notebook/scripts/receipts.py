"""Writing an export's files: all or none, and only over those that export itself has written.

A receipt is JSON, {"version": 1, "digests": {path: digest}}. If it is lost, the user only has to
pass `overwrite=True`.
"""

import contextlib
import json
import os
from pathlib import Path

from xspawn import _core

_VERSION = 1


def _receipt_of(path: Path) -> Path:
    """Return the file of a script's receipt.

    The receipt is not in the script, where it would make each change show twice in a diff.
    """
    name = _core.digest(os.fsencode(path))
    return Path(_core.jobs_folder()).with_name("exports") / f"{name}.json"


def _written_before(path: Path) -> dict[str, str]:
    """Return the digest of each file that the last export to this path wrote."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        receipt = json.loads(_receipt_of(path).read_bytes())
        return dict(receipt["digests"]) if receipt["version"] == _VERSION else {}
    return {}


def _digest(path: Path, data: bytes) -> str:
    """Return the digest of a file. git may have changed a script's line ends."""
    return _core.digest(data.replace(b"\r\n", b"\n") if path.suffix == ".py" else data)


def write(path: Path, files: dict[Path, bytes], overwrite: bool) -> None:
    """Write the files of the script at `path`, and remove unedited ones that it no longer has."""
    before = _written_before(path)
    digests = {str(file): _digest(file, data) for file, data in files.items()}
    for file in (each for each in files if each.exists() and not overwrite):
        if _digest(file, file.read_bytes()) not in (before.get(str(file)), digests[str(file)]):
            if str(file) in before:
                how = "has been edited since it was exported"
            else:
                how = "exists, and export did not write it"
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
