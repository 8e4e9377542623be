"""Makes docs/reference.md from the docstrings. `make reference` runs this."""

import importlib
import inspect
import re
import textwrap

from pages import ROOT

import fastnn
from fastnn._builtin import Builtin

PAGE = ROOT / "docs" / "reference.md"
INTRODUCTION = """\
# API reference

`make reference` writes this page from the docstrings, so edit those. Names are in `fastnn`, unless
their section names a module. A method is listed under the class that first defines it.
"""
# Where the names of `fastnn` itself go, by the start of the name of the module that defines them.
SECTIONS = {
    "Nets": ("fastnn.nets", "fastnn.models", "fastnn.xception"),
    "Layers": ("fastnn.layers",),
    "Restricted Boltzmann machines": ("fastnn.rbm", "fastnn.contrastive"),
    "Costs": ("fastnn.costs",),
    "Files, threads and seeds": (
        "fastnn.saving",
        "fastnn.runtime",
        "fastnn._target",
        "fastnn._seed",
    ),
    "Training": ("fastnn",),  # all the rest
}


def sections():
    """Each section's title, and its public classes and functions by name."""
    found = {title: {} for title in SECTIONS}
    for name in sorted(fastnn.__all__, key=str.lower):
        value = getattr(fastnn, name)
        title = next(t for t, starts in SECTIONS.items() if value.__module__.startswith(starts))
        found[title][name] = value
    for short_name in fastnn._ON_DEMAND:
        module = importlib.import_module(f"fastnn.{short_name}")
        names = sorted(module.__all__, key=str.lower)
        found[module.__name__] = {name: getattr(module, name) for name in names}
    return found


def members(value):
    """The public methods and properties that a class defines itself."""
    return {
        name: member
        for name, member in (vars(value) if inspect.isclass(value) else {}).items()
        if not name.startswith("_")
        and (isinstance(member, property) or (callable(member) and hasattr(member, "__code__")))
    }


def call(name, value):
    """How to call it, without annotations."""
    if isinstance(value, property) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return name
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def as_markdown(docstring):
    """Sections such as "Args:" become lists."""
    text = re.sub(r"^    (\w[\w, ]*): ", r"- `\1`: ", inspect.cleandoc(docstring), flags=re.M)
    text = re.sub(r"^(Args|Attributes|Raises|Returns):$", r"\1:\n", text, flags=re.M)
    return re.sub(r"^    +", "  ", text, flags=re.M)


def member_entries(value):
    return [
        f"**`{call('.' + name, member)}`**: {as_markdown(member.__doc__)}"
        for name, member in members(value).items()
        if member.__doc__
    ]


def entry(name, value):
    signature = textwrap.fill(call(name, value), 100, subsequent_indent="    ")
    parts = [f"### {name}", f"```text\n{signature}\n```", as_markdown(value.__doc__)]
    if value is fastnn.AbstractNet:
        return [
            *parts,
            *member_entries(value),
            "Built-in nets also have:",
            *member_entries(Builtin),
        ]
    return parts + member_entries(value)


def render():
    index, body = ["| Section | Names |", "|---|---|"], []
    for title, values in sections().items():
        anchor = re.sub(r"[.,]", "", title.lower()).replace(" ", "-")
        index.append(f"| [{title}](#{anchor}) | {', '.join(f'`{name}`' for name in values)} |")
        body.append(f"## {title}")
        for name, value in values.items():
            body += entry(name, value)
    return "\n\n".join([INTRODUCTION.strip(), "\n".join(index), *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
