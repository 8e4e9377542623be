"""The code in the docs runs. tests/peers runs the blocks that start with `# needs:`."""

import pytest
from pages import PAGES, run_page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    run_page(page, set(), tmp_path, monkeypatch)
