"""python wheelhouse.py FOLDER NAME...: wheels of these installed packages, and of all they need.

They stand in for a package index. auditwheel and patchelf must be on PATH.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.requirements import Requirement


def closure(names: list[str]) -> list[importlib.metadata.Distribution]:
    found: dict[str, importlib.metadata.Distribution] = {}
    while names:
        package = importlib.metadata.distribution(names.pop())
        if found.setdefault(package.name, package) is package:
            needs = map(Requirement, package.requires or ())
            names += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    return list(found.values())


def pack(package: importlib.metadata.Distribution, into: Path, work: Path) -> None:
    own = [f for f in package.files or () if f.parts[0] != ".." and f.suffix != ".pyc"]
    for file in own:
        if Path(file.locate()).is_file() and file.name not in ("direct_url.json", "INSTALLER"):
            (work / "tree" / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file.locate(), work / "tree" / file)
    subprocess.run(["wheel", "pack", work / "tree", "--dest-dir", work], check=True)
    [wheel] = work.glob("*.whl")
    if package.name != "pyzmq":  # Only it links libraries that a plain system lacks.
        shutil.copy(wheel, into)
        return
    variables = {**os.environ, "LD_LIBRARY_PATH": f"{sys.prefix}/lib"}
    subprocess.run(["auditwheel", "repair", "--wheel-dir", into, wheel], env=variables, check=True)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for each in closure(sys.argv[2:]):
        with tempfile.TemporaryDirectory() as folder:
            pack(each, Path(sys.argv[1]), Path(folder))
