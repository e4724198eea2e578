"""What a widget leaves in its notebook, so that its result outlives the kernel.

A widget's view is only the address of something in the kernel. So a second, plain output follows it, and is kept
up to date. The live view hides that copy with a style rule, which goes when the view does.
"""

import base64
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

from IPython.display import display, update_display

from mini_lib.viz.readout import STATIC, readout_script

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
WIDGET_STATE = "application/vnd.jupyter.widget-state+json"
STYLE_SHEET = STATIC / "custom.css"
HINT = (
    "<p><em>To bring back the controls, run the notebook from the top down to this cell. "
    "That replaces this stored result.</em></p>"
)


class Output:
    """A widget's two outputs in a cell: the live view with this id, and a static copy of its last result."""

    def __init__(self, model_id: str) -> None:
        self._model_id, self._name, self._shown = model_id, f"mini-lib-{model_id}", False
        self._copy: dict[str, str] = {}
        # The style sheet that the live view holds. It hides the static copy.
        rules = STYLE_SHEET.read_text(encoding="utf-8")
        self.style = f"<style>{rules}.{self._name} {{ display: none }}</style>"

    def keep(self, parts: Iterable[tuple[bytes, str]]) -> None:
        """Make the static copy from these pictures, each with the HTML of its table."""
        body = "".join(
            f'<img src="data:image/png;base64,{base64.b64encode(png).decode()}" alt="A widget\'s result">{table}'
            for png, table in parts
        )
        self._copy = {
            "text/html": f'<div class="mini-lib-kept {self._name}">{body}{HINT}</div>{readout_script()}',
            "text/plain": "<the widget's last result>",
        }
        if self._shown:
            update_display(self._copy, raw=True, display_id=self._name)

    def show(self, text: str, metadata: Mapping[str, Any] | None = None) -> None:
        """Display the live view, with `text` in its place where none can be shown, and then what `keep` has made."""
        view = {"version_major": 2, "version_minor": 0, "model_id": self._model_id}
        display({WIDGET_VIEW: view, "text/plain": text}, raw=True, metadata=metadata)
        display(self._copy, raw=True, display_id=self._name)
        self._shown = True


def drop_dead_views(notebook: MutableMapping[str, Any]) -> None:
    """Take out the widget views that would reopen as errors, because the notebook does not hold their state."""
    stored = notebook.get("metadata", {}).get("widgets", {}).get(WIDGET_STATE, {}).get("state", {})
    for cell in notebook.get("cells", ()):
        if "outputs" in cell:
            cell["outputs"] = [output for output in cell["outputs"] if _survives(output, stored)]


def _survives(output: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
    """Whether an output can be shown when the notebook is reopened. A dead widget view is removed from it."""
    data = output.get("data", {})
    if WIDGET_VIEW not in data or data[WIDGET_VIEW].get("model_id") in stored:
        return True
    del data[WIDGET_VIEW]
    return bool(data.keys() - {"text/plain"})
