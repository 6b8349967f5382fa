"""Turning what the drivers give into typed rows."""

from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache
from typing import Any, Generic, TypeVar

from sqlalchemy import Column, Table

from fullstop.store.tables.base import Row

R = TypeVar("R", bound=Row)


class Shape(Generic[R]):
    """A row class's table and columns. The class may have only some of its table's columns."""

    def __init__(self, row_type: type[R]) -> None:
        self.row_type = row_type
        self.table = _table_of(row_type)
        self.names = tuple(row_type.model_fields)
        self.columns: list[Column[Any]] = [self.table.c[name] for name in self.names]
        self.key = tuple(column.name for column in self.table.primary_key)
        # States arrive as text, and SQLite's booleans as numbers.
        self._converters: list[tuple[str, Callable[[Any], Any]]] = []
        for name, field in row_type.model_fields.items():
            if field.annotation is bool:
                self._converters.append((name, bool))
            elif isinstance(field.annotation, type) and issubclass(field.annotation, Enum):
                self._converters.append(
                    (name, {state.value: state for state in field.annotation}.__getitem__)
                )

    def row(self, values: Sequence[Any]) -> R:
        """From the first of `values`. The database has checked them, so pydantic does not."""
        fields = dict(zip(self.names, values, strict=False))
        for name, convert in self._converters:
            fields[name] = convert(fields[name])
        row = object.__new__(self.row_type)
        row.__dict__ = fields
        return row


def shape_of(row_type: type[R]) -> Shape[R]:
    return _shapes(row_type)


_shapes: Callable[[Any], Shape[Any]] = cache(Shape)


def columns_of(row_type: type[Row]) -> list[Column[Any]]:
    """What a statement selects for `Tx.load`."""
    return shape_of(row_type).columns


def _table_of(row_type: type[Row]) -> Table:
    while not hasattr(row_type, "__table__"):
        (row_type,) = row_type.__subclasses__()
    table: Table = row_type.__table__
    return table
