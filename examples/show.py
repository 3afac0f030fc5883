"""Run a notebook on its kernel, and print its output as it comes."""

import sys
import tempfile

import nbformat
from jupyter_client.manager import run_kernel


def main(path: str) -> int:
    notebook = nbformat.read(path, as_version=4)
    name = notebook.metadata.kernelspec.name
    with (
        tempfile.TemporaryDirectory() as folder,
        run_kernel(kernel_name=name, cwd=folder) as client,
    ):
        cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
        for number, source in enumerate(cells, 1):
            print(f"\nIn[{number}]:\n    " + source.replace("\n", "\n    ") + "\n", flush=True)
            if client.execute_interactive(source, allow_stdin=False)["content"]["status"] != "ok":
                return 1
            print()
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
