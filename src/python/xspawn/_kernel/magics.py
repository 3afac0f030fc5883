"""The magics that IPython leaves to a kernel, since they need the front end."""

import functools
import os
import shlex
import subprocess
import tokenize
from pathlib import Path

from IPython.core import page
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell


def clear(shell: InteractiveShell, line: str) -> None:
    """Clear the cell's output."""
    shell.display_pub.clear_output()


def less(shell: InteractiveShell, line: str) -> None:
    """Show a file in the pager."""
    if not line:
        raise UsageError("Missing filename.")
    path = os.path.expanduser(line)
    if path.endswith(".py"):
        with tokenize.open(path) as source:
            page.page(shell.pycolorize(source.read()))
    else:
        page.page(Path(path).read_text(errors="replace"))


def man(shell: InteractiveShell, line: str) -> None:
    """Show a manual page in the pager."""
    try:
        found = subprocess.run(["man", *shlex.split(line)], capture_output=True)
    except FileNotFoundError:
        raise UsageError("the man program is not installed") from None
    page.page((found.stdout or found.stderr).decode(errors="replace"))


def edit(shell: InteractiveShell, line: str) -> None:
    """Ask the front end to open an editor on a file, an object's source or earlier input.

    -n LINE opens it at a line, and -r takes earlier input as it was typed.
    """
    from IPython.core.magics.code import CodeMagics, MacroToEdit

    options, target = CodeMagics(shell).parse_options(line, "prn:")
    try:
        file, number, _ = CodeMagics._find_edit_target(shell, target, options, ["", ""])
    except MacroToEdit:
        raise UsageError("a macro cannot be edited from a notebook") from None
    if file is not None:
        shell.payload_manager.write_payload(
            {"source": "edit_magic", "filename": os.path.abspath(file), "line_number": number}
        )


def connect_info(shell: InteractiveShell, line: str) -> None:
    """Print what another front end needs to connect to this kernel."""
    file = shell.parent.connection_file
    print(f"{Path(file).read_text().rstrip()}\n\nTo connect from this machine:")
    print(f"    jupyter console --existing {shlex.quote(file)}")


def autosave(shell: InteractiveShell, line: str) -> None:
    """Set the seconds between the classic notebook's saves; 0 turns them off."""
    try:
        seconds = int(line)
    except ValueError:
        raise UsageError(f"%autosave requires an integer, got {line!r}") from None
    script = f"IPython.notebook.set_autosave_interval({seconds * 1000})"
    shell.display_pub.publish({"application/javascript": script})
    print(f"Autosaving every {seconds} seconds" if seconds else "Autosave disabled")


def register(shell: InteractiveShell) -> None:
    for function in (clear, less, man, edit, connect_info, autosave):
        magic = functools.update_wrapper(functools.partial(function, shell), function)
        shell.register_magic_function(magic, "line", function.__name__)
    shell.magics_manager.register_alias("more", "less")
