"""Every module here lists its rows in `ROWS`."""

import importlib
import pkgutil

FAMILIES = "TIMRDA"  # the order of the table

_rows = [
    row
    for module in pkgutil.iter_modules(__path__)
    for row in importlib.import_module(f"{__name__}.{module.name}").ROWS
]
ROWS = {row.name: row for row in sorted(_rows, key=lambda r: (FAMILIES.index(r.name[0]), r.name))}
