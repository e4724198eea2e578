"""The parts of a widget's view. static/custom.css styles their classes."""

import html
from collections.abc import Iterable
from typing import Any

import ipywidgets


class Pane(ipywidgets.VBox):
    """A picture above its table. Two stand side by side where there is room."""

    def __init__(self) -> None:
        self.picture = ipywidgets.Image(format="png", layout={"align_self": "flex-start", "margin": "0"})
        self.table = ipywidgets.HTML()
        layout = {"flex": "1 1 700px", "margin": "6px 6px 0 0", "overflow": "auto"}
        super().__init__([self.picture, self.table], layout=layout)
        self.add_class("mini-lib-pane")

    def show(self, png: bytes, table: str) -> None:
        self.table.value, self.picture.value = table, png


def message_html(text: str, error: Exception | None = None) -> str:
    return text and f'<div class="mini-lib-{"error" if error else "note"}">{html.escape(text)}</div>'


def row(children: Iterable[Any], **layout: str) -> Any:
    return ipywidgets.Box(
        list(children), layout={"flex_flow": "row wrap", "align_items": "flex-end"} | layout
    )
