"""Execute the notebooks, and fail on any error or warning. `--save` writes their outputs back."""

import argparse
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

FOLDER = Path(__file__).resolve().parent


def execute(path):
    notebook = nbformat.read(path, as_version=4)
    metadata = notebook.metadata.copy()
    NotebookClient(notebook, timeout=900, record_timing=False, coalesce_streams=True).execute()
    notebook.metadata = metadata  # without the version of Python that happened to run it
    return notebook


def warnings_in(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return "".join(output.text for output in outputs if output.get("name") == "stderr")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="by default, every notebook")
    parser.add_argument("--save", action="store_true", help="write the outputs back")
    arguments = parser.parse_args()

    failed = []
    for path in arguments.paths or sorted(FOLDER.glob("*.ipynb")):
        print(path.name, flush=True)
        try:
            notebook = execute(path)
            problem = warnings_in(notebook)
        except CellExecutionError as error:
            problem = str(error)
        if problem:
            print(problem, file=sys.stderr)
            failed.append(path.name)
        elif arguments.save:
            nbformat.write(notebook, path)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
