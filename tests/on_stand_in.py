"""Run a chapter on the stand-in device, at rehearsal size. Fails if a widget works but never uses the device."""

import argparse
import contextlib
import faulthandler
import os
import sys
import tempfile
from pathlib import Path

import torch

from mini_lib.course.device import DEVICE_VARIABLE, REHEARSAL_VARIABLE
from mini_lib.viz.widget import Widget
from scripts.run_chapter import find, run_chapter
from tests import stand_in


@contextlib.contextmanager
def installed_here_and_in_workers():
    """Workers inherit `sys.path`, and Python imports `sitecustomize` from it as it starts."""
    with tempfile.TemporaryDirectory() as folder:
        (shared := Path(folder, "used")).write_bytes(b"\0")
        program = f"from tests import stand_in; stand_in.install({str(shared)!r})"
        Path(folder, "sitecustomize.py").write_text(program, encoding="utf-8")
        sys.path.insert(0, folder)
        yield stand_in.install(shared)


@contextlib.contextmanager
def widget_uses_the_device(shown):
    """A widget trains or measures if it names a device, or if its cell runs a layer on the CPU."""
    layers_on_cpu = set()

    def note(layer, inputs):
        if any(type(value) is torch.Tensor and value.is_cpu for value in inputs):
            layers_on_cpu.add(type(layer).__name__)

    stand_in.was_used()
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield
    if isinstance(widget := shown[0], Widget) and (widget.device or layers_on_cpu):
        assert stand_in.was_used(), (
            f"The widget never uses the device. On the CPU ran: {sorted(layers_on_cpu)}"
        )
        assert str(widget.device).startswith(stand_in.NAME), f"The widget says that it ran on {widget.device}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=find, help="a path, or the start of a chapter's name")
    parser.add_argument("--pictures", type=Path, metavar="FOLDER", help="save every picture here")
    arguments = parser.parse_args()
    faulthandler.enable()
    os.environ.update({DEVICE_VARIABLE: stand_in.NAME, REHEARSAL_VARIABLE: "1"})
    with installed_here_and_in_workers():
        sys.exit(not run_chapter(arguments.notebook, arguments.pictures, widget_uses_the_device))


if __name__ == "__main__":
    main()
