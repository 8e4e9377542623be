"""The manual is whole: its reference is current, and its pages can be reached."""

import inspect
import pkgutil
import re

import pytest
from api_reference import PAGE, members, render, sections
from pages import PAGES, ROOT

import fastnn


def test_the_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), "run `make reference`"


def test_every_public_name_is_documented():
    missing = []
    for values in sections().values():
        for name, value in values.items():
            if not value.__doc__ or value.__doc__.startswith(f"{name}("):  # as dataclasses make up
                missing.append(name)
            missing += [
                f"{name}.{m}" for m in members(value) if not inspect.getdoc(getattr(value, m))
            ]
    assert not missing


def test_every_public_module_is_in_the_reference():
    homes = {value.__module__.split(".")[1] for s in sections().values() for value in s.values()}
    modules = {module.name for module in pkgutil.iter_modules(fastnn.__path__)}
    assert {name for name in modules if not name.startswith("_")} <= homes


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", (ROOT / "README.md").read_text("utf-8"), re.M)
    assert sorted(ROOT / name for name in listed) == sorted(ROOT.glob("docs/**/*.md"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`.*?`", "", page.read_text("utf-8"), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings}
