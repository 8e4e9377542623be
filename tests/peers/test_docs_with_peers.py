"""The blocks in the docs that need a big package. Those that need a data set are only compiled."""

from importlib.util import find_spec

import pytest
from pages import PAGES, blocks, run_page

MODULES = {"torch": "torch", "tensorflow": "tensorflow", "mpi": "mpi4py"}
AVAILABLE = {need for need, module in MODULES.items() if find_spec(module)}
PAGES = [page for page in PAGES if any(needs and needs <= AVAILABLE for _, needs in blocks(page))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    run_page(page, AVAILABLE, tmp_path, monkeypatch)
