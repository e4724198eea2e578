"""What a notebook keeps of a widget. tests/browser/test_shell.py follows it through a restart."""

import base64
import io

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from PIL import Image

from mini_lib.viz.outputs import WIDGET_STATE, WIDGET_VIEW, drop_dead_views
from scripts.execute_notebooks import execute

CELLS = [
    """
from mini_lib.viz.style import new_figure, ran_on
from mini_lib.viz.widget import RunWidget

def run():
    for step in range(3):
        figure, _ = new_figure(size=(2, 1))
        figure.table, figure.notes = [{"step": step}], ["A note."]
        yield figure

RunWidget(run)
""",
    "%matplotlib inline\nran_on(new_figure(size=(2, 1))[0], 'cpu')",
]


def test_an_executed_notebook_keeps_the_picture_the_table_and_a_cells_device(tmp_path):
    nbformat.write(new_notebook(cells=list(map(new_code_cell, CELLS))), tmp_path / "a.ipynb")
    (picture, table), (figure,) = (cell.outputs for cell in execute(tmp_path / "a.ipynb").cells)
    assert set(picture.data) == {"image/png", "text/plain"}
    assert "<td>2</td>" in table.data["text/html"] and "A note." in table.data["text/html"]
    width, height = Image.open(io.BytesIO(base64.b64decode(figure.data["image/png"]))).size
    assert width == 200 and height > 100  # with its caption, even where matplotlib has its own way to show it


def test_only_the_views_whose_state_is_not_saved_are_dropped():
    outputs = [
        new_output("display_data", data={WIDGET_VIEW: {"model_id": name}, "text/plain": name})
        for name in ("gone", "saved")
    ]
    cells = [new_markdown_cell(), new_code_cell(outputs=[*outputs, new_output("stream", text="printed")])]
    notebook = new_notebook(cells=cells, metadata={"widgets": {WIDGET_STATE: {"state": {"saved": {}}}}})
    drop_dead_views(notebook)
    assert notebook.cells[1].outputs == [outputs[1], new_output("stream", text="printed")]
    nbformat.validate(notebook)
