import numpy as np
import pytest
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.font_manager import FontProperties

from mini_lib.viz.stamps import StampingRenderer


@pytest.mark.parametrize("angle", [0, 90, 30])
@pytest.mark.parametrize("text", ["Throughput (jq)", ".", " "])
def test_a_stamp_is_what_matplotlib_draws(text, angle):
    pictures = []
    for renderer in (RendererAgg(200, 200, 100), StampingRenderer(200, 200, 100)):
        np.asarray(renderer.buffer_rgba())[:] = 255
        gc = renderer.new_gc()
        gc.set_foreground("#0072B280")
        renderer.draw_text(gc, 20.3, 170.8, text, FontProperties(size=10), angle)
        pictures.append(np.asarray(renderer.buffer_rgba()).astype(int))
    assert np.abs(pictures[0] - pictures[1]).max() <= 2
