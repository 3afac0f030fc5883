"""The manual's samples run, and show the output that their pages show.

CONTRIBUTING.md describes how a page marks its samples. To keep CI short, this file runs only the
pages in QUICK_PAGES. `./dev docs` runs the others, through suites/docs.py.
"""

import contextlib
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from urllib.parse import unquote

import pytest

from harness import ROOT, Kernel, display_id, plain

pytestmark = pytest.mark.cross_section

DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
QUICK_PAGES = [DOCS / "tutorial.md", DOCS / "guides/many-files.md", DOCS / "command.md"]
IS_UPDATING = os.environ.get("UPDATE_MANUAL") == "1"

SAMPLE = re.compile(
    r"^(?P<marks>(?:<!-- .* -->\n)*)"
    r"```(?P<language>python|console)\n(?P<code>(?s:.*?))^```\n"
    r"(?P<output_block>\n```text\n(?P<output>(?s:.*?))^```\n)?"
    r"(?:\n!\[[^\]]*\]\((?P<picture>[^)]*\.svg)\)\n)?",
    re.MULTILINE,
)
MARKS = {"kernel", "varies", "types", "stop button after", "not run"}
# What a mark "varies" can name, besides "order" for the order of the lines.
VARYING = {
    "ids": r"\b[0-9a-f]{8}\b",
    "pids": r"(?<=pid )\d+",
    "ranks": r"(?:(?<=rank )|(?<=process ))\d+",
    "workers": r"(?:(?<=worker )|(?<=Worker-))\d+",
    "times": r"\d{4}-\d\d-\d\d \d\d:\d\d(:\d\d)?|\b\d+(\.\d+)? (ms|s|min)\b",
    "versions": r"(?<=[a-z] )\d+(\.\d+)+",
    "decimals": r"-?\d+\.\d+(e-?\d+)?",
    "integers": r"\b\d+\b",
}


@dataclass
class Shown:
    """What a sample leaves on the screen."""

    text: str
    error: str | None = None
    chart: str | None = None  # The SVG source of the first chart.


def page_name(page):
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def samples_of(page):
    return list(SAMPLE.finditer(page.read_text(encoding="utf-8")))


def marks_of(sample):
    marks = dict(re.findall(r"<!-- (.*?): (.*) -->", sample["marks"]))
    assert len(marks) == sample["marks"].count("\n") and set(marks) <= MARKS, sample["marks"]
    return marks


def tidy(text, folder):
    """Remove colours, spaces at the ends of lines, and this machine's paths."""
    text = plain(text).replace(f"{folder}/", "").replace(sys.prefix, "…")
    return re.sub(r"(?m) +$", "", text)


def render(out, folder):
    """Reduce a cell's messages to what a front end shows once the cell has ended."""
    parts = {}  # An update replaces the display that has its id.
    chart = None
    for number, message in enumerate(out.messages):
        content = message["content"]
        place = display_id(content) or number
        if message["msg_type"] == "stream":
            parts[place] = content["text"]
        elif message["msg_type"] == "error":
            parts[place] = "\n".join(content["traceback"]) + "\n"
        elif "data" in content:
            html = content["data"].get("text/html", "")
            text = content["data"].get("text/plain", "")
            if image := re.search(r'src="data:image/svg\+xml,([^"]*)"', html):
                chart, text = unquote(image[1]) + "\n", ""
            # The panel of the ranks' states stays only after a slow run.
            if content["metadata"].get("xspawn") in ("panel", "over"):
                text = ""
            parts[place] = text + "\n" if text else ""
    return Shown(tidy("".join(parts.values()), folder), out.error, chart)


def run_cell(kernel, code, marks):
    out = kernel.start(code)
    if "types" in marks:
        for line in marks["types"].split("; "):
            prompt = kernel.prompt()
            while kernel.pump(0.3):  # Output comes on another socket than the prompt does.
                pass
            out.messages.append({"msg_type": "stream", "content": {"text": f"{prompt}{line}\n"}})
            kernel.client.input(line)
    if "stop button after" in marks:
        kernel.pump_until(lambda: marks["stop button after"] in out.text or out.idle)
        kernel.manager.interrupt_kernel()
    return render(kernel.finish(out), kernel.folder)


def run_commands(transcript, folder):
    """Run the lines that start with "$ " in one shell, and return a new transcript."""
    commands = re.findall(r"(?m)^\$ (.*)", transcript)
    script = "".join(f"cat <<'END'\n$ {command}\nEND\n{command}\n" for command in commands)
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=120,
    )
    assert done.returncode == 0, done.stdout
    return Shown(tidy(done.stdout, folder))


def agrees(written, real, varies=()):
    """Tell whether a page's output is the real one. A "…" stands for text that is left out."""

    def masked(text):
        for kind in varies:
            if kind != "order":
                text = re.sub(VARYING[kind], f"<{kind}>", text)
        lines = text.strip("\n").splitlines()
        if varies:  # A table's columns are as wide as their values.
            lines = [" ".join(line.split()) for line in lines]
        return sorted(lines) if "order" in varies else lines

    pattern = ""
    for line in masked(written):
        if line == "…":
            pattern += r"(?:.*\n)*?"
        else:
            pattern += ".*".join(map(re.escape, line.split("…"))) + r"\n"
    return re.fullmatch(pattern, "".join(line + "\n" for line in masked(real))) is not None


def outline(chart):
    """Return what every run's chart has in common: its number of curves, and its words."""
    labels = " ".join(re.findall(r">([^<]*)</text>", chart))
    return chart.count("<polyline"), re.findall(r"[a-z]{2,}", labels)


def check_picture(page, sample, chart):
    assert chart, f"no chart came from:\n{sample['code']}"
    file = page.parent / sample["picture"]
    is_current = file.exists() and outline(file.read_text(encoding="utf-8")) == outline(chart)
    if IS_UPDATING and not is_current:
        file.write_text(chart, encoding="utf-8")
    else:
        assert is_current, f"{sample['picture']} is not the chart of:\n{sample['code']}"


def check_page(page, folder, env=()):
    """Run a page's samples from top to bottom in a new folder, as its reader would.

    `env` has further environment variables for the page's kernels.
    """
    folder.mkdir()
    corrections = []
    with contextlib.ExitStack() as kernels:
        kernel = None
        for sample in samples_of(page):
            marks = marks_of(sample)
            if "not run" in marks:
                continue
            if sample["language"] == "console":
                written, shown = sample["code"], run_commands(sample["code"], folder)
                correction = sample.span("code"), shown.text
            else:
                if kernel is not None and "kernel" in marks:
                    # Closing the kernel would also end the jobs that it has detached.
                    kernel.manager.shutdown_kernel()
                if kernel is None or "kernel" in marks:
                    name = marks.get("kernel", "xspawn")
                    kernel = kernels.enter_context(Kernel(folder, name, env))
                written, shown = sample["output"] or "", run_cell(kernel, sample["code"], marks)
                start = sample.end("code") + len("```\n")
                block = f"\n```text\n{shown.text.rstrip()}\n```\n" if shown.text else ""
                correction = (start, start + len(sample["output_block"] or "")), block
            varies = marks["varies"].split(", ") if "varies" in marks else ()
            if not agrees(written, shown.text, varies) or (shown.error or "") not in written:
                assert IS_UPDATING, f"{sample['code']}\nshows this instead:\n\n{shown.text}"
                corrections.append(correction)
            if sample["picture"]:
                check_picture(page, sample, shown.chart)
    if corrections:
        text = page.read_text(encoding="utf-8")
        for (start, end), replacement in reversed(corrections):
            text = text[:start] + replacement + text[end:]
        page.write_text(text, encoding="utf-8")


@pytest.mark.parametrize("page", QUICK_PAGES, ids=page_name)
def test_samples_show_what_the_page_shows(xspawn, page):
    check_page(page, xspawn.folder / "notebooks")


@pytest.mark.parametrize(
    ("written", "real", "varies", "expected"),
    [
        ("a\nb\n", "a\nb\n", [], True),
        ("a\n", "a\nwarning\n", [], False),
        ("", "warning\n", [], False),
        ("b\na\n", "a\nb\n", [], False),
        ("b\na\n", "a\nb\n", ["order"], True),
        ("pid 1 gave 2\n", "pid 77 gave 2\n", ["pids"], True),
        ("pid 1 gave 2\n", "pid 77 gave 3\n", ["pids"], False),
        ("…\nlast\n", "a\nb\nlast\n", [], True),
        ("a…\n", "ab\nc\n", [], False),
    ],
)
def test_only_marked_differences_are_allowed(written, real, varies, expected):
    assert agrees(written, real, varies) == expected


def test_the_reference_has_every_option_and_flag(xspawn):
    from xspawn._base import options

    reference, command = ((DOCS / name).read_text() for name in ("reference.md", "command.md"))
    assert [name for name in options.OPTIONS if f"| `{name}` |" not in reference] == []
    flags = set(re.findall(r"--[a-z-]+", xspawn("run", "--help").stdout.partition("Forms:")[0]))
    assert {flag for flag in flags if flag not in command} == {"--help"}


def test_the_reference_has_every_public_name():
    import xspawn

    page = (DOCS / "api.md").read_text()
    assert [name for name in (*xspawn.__all__, "map") if f"| `xspawn.{name}` |" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    """The anchors are GitHub's. The site's generator checks its own."""
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
        ], anchor
