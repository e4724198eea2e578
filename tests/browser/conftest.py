import os

import pytest

from scripts import browser


@pytest.fixture
def page(tmp_path):
    """A browser on a JupyterLab of its own, whose copy of the course is in `tmp_path / "course"`."""
    if browser.find_chromium() is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("The browser test needs Chromium on PATH, or its path in CHROMIUM.")
    with browser.course_in_browser(tmp_path) as page:
        yield page
