"""Run clang-tidy on the named C++ files, unless they have passed as they are.

Usage: tidy.py BUILD ZIG FILE... A header is checked through the source of the same name.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# By folder. The x86 intrinsics that windows.h includes suit only the clang that they came with.
TARGETS = {"windows": "aarch64-windows-gnu", "darwin": "aarch64-macos.13.3"}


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


def cross_options(zig: str, target: str) -> list[str]:
    """zig has the headers of other systems, and says how it would have clang read them."""
    probe = [zig, "c++", "-target", target, "-xc++", "-E", "-v", "-"]
    said = subprocess.run(probe, input="", capture_output=True, text=True, check=True).stderr
    words = shlex.split(next(line for line in said.splitlines() if " -cc1 " in line))
    names = {"-triple": "--target=", "-isystem": "-isystem", "-D": "-D"}
    given = [names[a] + b for a, b in pairwise(words) if a in names]
    libraries = f"-idirafter{sys.prefix}/include"
    return ["--", "-std=gnu++20", "-nostdlibinc", f"-I{ROOT / 'src'}", libraries, *given]


def main() -> int:
    build, zig = Path(sys.argv[1]), sys.argv[2]
    commands = json.loads((build / "compile_commands.json").read_text())
    compiler = commands[0]["command"].split()[0]
    # Files of the portable build get the options of their neighbours.
    native = ["-p", str(build), "--extra-arg=-nostdlibinc", *system_headers(compiler)]
    named = {(ROOT / name).with_suffix(".cpp") for name in sys.argv[3:]}
    sources = [path for path in sorted(named) if path.exists()]
    passed = build / "tidy"
    passed.mkdir(exist_ok=True)

    def check(source: Path) -> bool:
        inputs = sorted(
            with_headers(source, {ROOT / ".clang-tidy", *source.parent.glob(".clang-tidy")})
        )
        stamp = passed / hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
        if not stamp.exists():
            target = TARGETS.get(source.parent.name)
            options = cross_options(zig, target) if target else native
            run = subprocess.run(
                ["clang-tidy", "--quiet", source, *options], capture_output=True, text=True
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
