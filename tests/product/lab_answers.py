"""Reads the answers to the labs' exercises. answers/README.md describes their files."""

import re
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).with_name("answers")


@dataclass
class Answer:
    exercise: int  # The first is 1.
    name: str
    code: str
    flags: set[str]
    hint: str = ""  # A pattern, if the answer is wrong.

    def accepts(self, verdict: str) -> bool:
        """Tell whether the check has said what this answer deserves."""
        if "right" in self.flags:
            return verdict == "Correct."
        is_blamed_rightly = all(
            (blame in verdict) == (blame in self.hint)
            for blame in ("your code raised", "the check itself failed")
        )
        return is_blamed_rightly and bool(re.match(f"Not yet: .*(?:{self.hint})", verdict))


def _code_of(body: str, solution: str) -> str:
    if not body.startswith("- "):
        return body
    lines = [line.replace(r"\n", "\n") for line in body.splitlines()]
    for old, new in zip(lines[::2], lines[1::2], strict=True):
        assert old[0] + new[0] == "-+" and old[2:] in solution, body
        solution = solution.replace(old[2:], new[2:])
    return solution


def answers_to(lab: Path, solutions: list[str]) -> list[Answer]:
    text = (FOLDER / f"{lab.stem}.txt").read_text(encoding="utf-8")
    sections = re.split(r"(?m)^=== exercise \d+\n", text)[1:]
    answers = []
    for exercise, (section, solution) in enumerate(zip(sections, solutions, strict=True), 1):
        for entry in re.split(r"(?m)^--- ", section)[1:]:
            heading, _, body = entry.partition("\n")
            flags, _, title = heading.partition(": ")
            name, _, hint = title.partition(" => ")
            code = _code_of(body.strip("\n"), solution)
            answers.append(Answer(exercise, name, code, set(flags.split(", ")), hint))
    return answers
