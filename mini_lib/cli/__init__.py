"""The `mini-lib` command.

Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`, which returns the exit status.
The first line of its docstring is its help.
"""

import argparse
import sys
from collections.abc import Sequence

from mini_lib.cli import doctor, lab, train

__all__ = ["main"]

COMMANDS = {"lab": lab, "train": train, "doctor": doctor}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="mini-lib", description="A course on training a model that is too big for one device."
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args(argv)
    try:
        return COMMANDS[arguments.command].run(arguments)
    except (ValueError, OSError) as error:
        print(f"mini-lib {arguments.command}:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"mini-lib {arguments.command}: interrupted", file=sys.stderr)
        return 130
