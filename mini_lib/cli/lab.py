"""Copy the course to a folder of your own, and open it in JupyterLab."""

import argparse
import os
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mini_lib.cli import course_copy
from mini_lib.cli.course_copy import FOLDER, NEW_EDITION


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        help=f"where the notebooks go; any already there are kept (default: the copy you are in, or {FOLDER})",
    )
    parser.add_argument(
        "--no-solutions",
        action="store_true",
        help="leave out the exercises' hints and solutions, for a class",
    )
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.add_argument(
        "--no-browser", action="store_true", help="start JupyterLab, but only print its address"
    )
    parser.add_argument(
        "--port", type=int, help="the port for JupyterLab (default: the first free from 8888)"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.port is not None and not 0 < arguments.port < 65536:
        raise ValueError(f"--port must be from 1 to 65535, not {arguments.port}.")
    chapters = course_copy.shipped_chapters()
    root = folder = (arguments.folder or course_copy.default_folder(chapters)).expanduser().resolve()
    if course_copy.has_first_edition(root):
        folder = root / NEW_EDITION
        print(
            f"{root} has notebooks of the first edition, which do not run with this version of mini_lib. "
            f"They are left as they are, with your answers. The new edition is beside them, in {NEW_EDITION}."
        )
    copied = course_copy.copy_course(chapters, folder, solutions=not arguments.no_solutions)
    print(f"The course is in {folder}: {copied} notebooks copied, {len(chapters) - copied} already there.")
    if copied < len(chapters):
        print("Your copies are never overwritten. To start a chapter afresh, rename or delete yours.")
    if not arguments.copy_only:
        open_lab(root, folder / chapters[0].name, browser=not arguments.no_browser, port=arguments.port)
    return 0


def open_lab(root: Path, notebook: Path, *, browser: bool, port: int | None) -> None:
    """Start JupyterLab on the folder `root`, with this notebook open."""
    if find_spec("jupyterlab") is None:
        raise ValueError(
            'JupyterLab is not installed. Run: python -m pip install jupyterlab "ipykernel>=7.4", '
            "or open the folder in any notebook editor."
        )
    from jupyterlab.labapp import LabApp

    from mini_lib.viz.outputs import STYLE_SHEET, drop_dead_views

    def before_saving(model: dict[str, Any], **_others: object) -> None:
        if model.get("type") == "notebook" and model.get("content"):
            drop_dead_views(model["content"])

    # Lab's terminals find `mini-lib` and this Python, even if the environment was never activated.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    address = quote(notebook.relative_to(root).as_posix())
    options = [str(root), f"--LabApp.default_url=/lab/tree/{address}", "--custom-css"]
    if not browser:
        options.append("--no-browser")
    if port:
        options.append(f"--port={port}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.append("--allow-root")  # as in most containers; Jupyter still asks for its token
    server = LabApp.initialize_server(options)
    server.contents_manager.register_pre_save_hook(before_saving)
    settings = server.web_app.settings
    # It goes last, so that a style sheet of the reader's is found first.
    settings["static_custom_path"].append(str(STYLE_SHEET.parent))
    if "terminal_manager" in settings and "shell_command" not in server.terminado_settings:
        del settings["terminal_manager"].shell_command[1:]  # a login shell would reset PATH
    server.start()
