"""The tables. Times are microseconds since 1970, money is in the units of `money.py`, and JSON is text.

Each table has two classes. `Run` is one row, which code reads and writes. `Runs` is the table, whose columns
statements are written with. The split keeps rows free of the ORM's cost for each attribute.
"""

from importlib import import_module
from pkgutil import iter_modules

# Importing a module registers its tables, so Alembic sees them all.
for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
