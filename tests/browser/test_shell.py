"""What every widget does in JupyterLab and Chromium, on a small notebook."""

import base64
import io
import sysconfig
from pathlib import Path

import nbformat
import numpy as np
from nbformat.v4 import new_code_cell, new_notebook
from PIL import Image
from playwright.sync_api import expect

from scripts import browser
from scripts.execute_notebooks import METADATA

WIDGET = """
from mini_lib.viz.controls import slider
from mini_lib.viz.style import new_figure
from mini_lib.viz.widget import Widget

def draw(height):
    if height == 0:
        raise ValueError("Too low.")
    figure, axes = new_figure(margins=(1, 1, 1, 1))
    axes.plot([0, height])
    figure.table, figure.notes = [{"name": "<b>$1 to $2</b>", "height": height}], [f"It is {height} high."]
    return figure

Widget(draw, height=slider("Height", 5, 0, 9))
"""
TYPE_IN_A_TERMINAL = """async line => {
    const terminal = await jupyterapp.serviceManager.terminals.startNew();
    return new Promise(resolve => {
        let screen = "";
        terminal.messageReceived.connect((_, message) => {
            screen += message.content.join("");
            if (screen.includes("DONE")) resolve(screen);
        });
        terminal.send({type: "stdin", content: [line + "; echo DO''NE\\r"]});
    });
}"""


def brightness(picture):
    return np.median(Image.open(io.BytesIO(picture.screenshot())).convert("L"))


def test_a_result_is_pinned_saved_and_found_again_after_a_restart(page, tmp_path):
    course = tmp_path / "course"
    cells = [new_code_cell(WIDGET), new_code_cell("draw(1)")]
    nbformat.write(new_notebook(cells=cells, metadata=METADATA), course / "small.ipynb")
    (widget,) = browser.run_chapter(page, "small.ipynb")
    expect(page.locator(".mini-lib-kept")).to_be_hidden()

    # One drag goes on through several redraws, and past the end, where the widget refuses.
    browser.button(widget, "Pin").click()
    handle = widget.get_by_role("slider")
    handle.hover()
    box = handle.bounding_box()
    page.mouse.down()
    for across in (-8, -30):
        with browser.picture_changes(widget):
            page.mouse.move(box["x"] + across, box["y"])
    page.mouse.move(0, box["y"])
    expect(widget).to_contain_text("Too low.")
    expect(widget.locator(".mini-lib-pane").first).to_have_css("opacity", "0.3")
    page.mouse.move(box["x"] + 500, box["y"])
    page.mouse.up()
    expect(widget.locator(".mini-lib-table p")).to_have_text(["It is 9 high.", "It is 5 high."])

    browser.button(widget, "Save").click()
    expect(widget).to_contain_text(f"Saved in {course / 'results'}: result-1.png")
    saved = np.asarray(Image.open(course / "results" / "result-1.png"))

    (kept,) = browser.save_restart_reopen(page)
    expect(kept.locator("td")).to_have_text(["<b>$1 to $2</b>", "9", "<b>$1 to $2</b>", "5"])
    expect(kept).to_contain_text("It is 9 high.")
    sources = [each.get_attribute("src").partition(",")[2] for each in kept.locator("img").all()]
    assert np.array_equal(np.vstack([Image.open(io.BytesIO(base64.b64decode(s))) for s in sources]), saved)

    pictures = [kept.locator("img").first, page.locator(".jp-RenderedImage img")]
    assert all(brightness(picture) > 240 for picture in pictures)
    browser.set_look(page, "JupyterLab Dark", 480)
    for picture in pictures:
        assert brightness(picture) < 40
        assert picture.bounding_box()["width"] >= 700

    screen = page.evaluate(TYPE_IN_A_TERMINAL, "command -v mini-lib")
    assert str(Path(sysconfig.get_path("scripts"), "mini-lib")) in screen
