"""Run a chapter's cells and widgets in this process, with no Jupyter, and print what they show."""

import argparse
import ast
import contextlib
import itertools
import json
import linecache
import os
import sys
import time
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

NOTEBOOKS = Path(__file__).resolve().parents[1] / "notebooks"
PICTURE = "picture: "  # starts a line that names a saved picture

# Is entered round each cell, which adds its result to the list that it is given. It may raise to fail the cell.
Check = Callable[[list[Any]], contextlib.AbstractContextManager[object]]


def find(name: str) -> Path:
    """The notebook at this path, or the one chapter whose name starts like this."""
    if Path(name).is_file():
        return Path(name)
    matches = [path for path in NOTEBOOKS.glob("*.ipynb") if path.name.startswith(name)]
    if len(matches) != 1:
        raise argparse.ArgumentTypeError(f"{len(matches)} chapters start with {name!r}; name exactly one")
    return matches[0]


def run_chapter(path: Path, pictures: Path | None = None, check: Check = contextlib.nullcontext) -> bool:
    """Whether every cell passed. One that fails prints its traceback, and the rest still run."""
    os.environ.update(MINI_LIB_RUN_WIDGETS="1", TQDM_DISABLE="1", HF_HUB_OFFLINE="1")
    # As in a kernel, so that cloudpickle sends a cell's classes to the workers whole.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    names, failed = (f"{path.stem}_{number}.png" for number in itertools.count()), []
    for name, source in (cells := list(_code_cells(path))):
        shown: list[Any] = []
        started = time.monotonic()
        print(f"--- {name}", flush=True)
        try:
            with check(shown):
                shown.append(_run_cell(name, source, vars(main)))
                png = _show(shown[0])
            if png and pictures:
                pictures.mkdir(parents=True, exist_ok=True)
                (file := pictures / next(names)).write_bytes(png)
                print(f"{PICTURE}{file}")
        except Exception as error:
            traceback.print_exc(file=sys.stdout)
            failed.append(f"{name}: {traceback.format_exception_only(error)[0].splitlines()[0]}")
        if (seconds := time.monotonic() - started) >= 1:
            print(f"({seconds:.1f} s)")
    for failure in failed:
        print(f"FAILED {failure}")
    print(f"{len(failed)} of {len(cells)} cells failed." if failed else f"All {len(cells)} cells ran.")
    return not failed


def _code_cells(path: Path) -> Iterator[tuple[str, str]]:
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    for number, cell in enumerate((cell for cell in cells if cell["cell_type"] == "code"), 1):
        yield f"{path.stem}, cell {number}", "".join(cell["source"])


def _run_cell(name: str, source: str, namespace: dict[str, Any]) -> Any:
    """Returns the value of the last line, if that is an expression."""
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name  # for tracebacks
    tree = ast.parse(source, name)
    last: ast.expr = ast.Constant(None, lineno=1, col_offset=0)
    if tree.body and isinstance(ending := tree.body[-1], ast.Expr):
        tree.body, last = tree.body[:-1], ending.value
    exec(compile(tree, name, "exec"), namespace)
    return eval(compile(ast.Expression(last), name, "eval"), namespace)


def _show(value: Any) -> bytes | None:
    """Print a cell's result, and return its picture if it has one. Showing a widget runs it."""
    png = None
    if hasattr(value, "_repr_mimebundle_"):
        png = value._repr_mimebundle_().get("image/png")
    elif hasattr(value, "_repr_png_"):
        png = value._repr_png_()
    figure = getattr(value, "figure", value)
    for line in [*getattr(figure, "table", ()), *getattr(figure, "notes", ())] if png else [value]:
        if line is not None:
            print(line)
    return png


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=find, help="a path, or the start of a chapter's name")
    parser.add_argument("--pictures", type=Path, metavar="FOLDER", help="save every picture here")
    arguments = parser.parse_args()
    sys.exit(not run_chapter(arguments.notebook, arguments.pictures))


if __name__ == "__main__":
    main()
