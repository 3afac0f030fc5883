"""Run clang-tidy on the named C++ files, unless they have passed as they are.

A header is checked through the source of the same name.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def with_headers(path: Path, seen: set[Path]) -> set[Path]:
    seen.add(path)
    for name in re.findall(r'#include "(.+)"', path.read_text()):
        header = next(p for p in (path.parent / name, ROOT / "src" / name) if p.exists())
        if header not in seen:
            with_headers(header, seen)
    return seen


def system_headers(compiler: str) -> list[str]:
    """clang-tidy does not know where conda's GCC keeps the standard library."""
    probe = subprocess.run(
        [compiler, "-xc++", "-E", "-v", "-"], input="", capture_output=True, text=True
    )
    folders = re.findall(r"(?m)^ (/\S+)$", probe.stderr)
    return [
        f"--extra-arg=-isystem{f}" if "c++" in f else f"--extra-arg=-idirafter{f}" for f in folders
    ]


def main() -> int:
    build = Path(sys.argv[1])
    commands = json.loads((build / "compile_commands.json").read_text())
    options = [
        "--quiet",
        "--extra-arg=-nostdlibinc",
        *system_headers(commands[0]["command"].split()[0]),
    ]
    named = {(ROOT / name).with_suffix(".cpp") for name in sys.argv[2:]}
    # Files of the portable build get the options of their neighbours. These need other headers.
    foreign = {"windows", "darwin"}
    sources = [path for path in sorted(named) if path.exists() and path.parent.name not in foreign]
    passed = build / "tidy"
    passed.mkdir(exist_ok=True)

    def check(source: Path) -> bool:
        inputs = sorted(with_headers(source, {ROOT / ".clang-tidy"}))
        stamp = passed / hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
        if not stamp.exists():
            run = subprocess.run(
                ["clang-tidy", "-p", build, *options, source], capture_output=True, text=True
            )
            if run.returncode != 0:
                print(run.stdout + run.stderr, flush=True)
                return False
            stamp.touch()
        return True

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(check, sources))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
