"""Writes of many rows at once. On PostgreSQL each column travels as an array, and several writes as one statement."""

from collections.abc import Mapping
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import orjson
from sqlalchemy import (
    ARRAY,
    ColumnElement,
    Table,
    Text,
    bindparam,
    case,
    cast,
    delete,
    func,
    literal_column,
    select,
    update,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.sql.dml import UpdateBase

from fullstop.store.sql import Compiled


class Verb(Enum):
    INSERT = auto()
    INSERT_NEW = auto()  # A row that exists is left as it is.
    PUT = auto()  # A row that exists is replaced.
    ADD = auto()  # The numbers are added to those of a row that exists.
    UPDATE = auto()
    DELETE = auto()


class Write(NamedTuple):
    """The shape of a write. Rows are matched by primary key."""

    verb: Verb
    table: Table
    columns: tuple[str, ...]
    # For ADD: the columns that keep the greater value instead of the sum.
    greatest: tuple[str, ...] = ()


@cache
def for_postgres(writes: tuple[Write, ...]) -> Compiled:
    """Its parameters are named `array_name(position of the write, column)`."""
    counts = []
    for position, write in enumerate(writes):
        arrays = [_array(array_name(position, name), write.table.c[name]) for name in write.columns]
        given = func.unnest(*arrays).table_valued(*write.columns).render_derived()
        insert = postgresql.insert(write.table).from_select(
            write.columns, select(given), include_defaults=False
        )
        statement = _statement(write, {name: given.c[name] for name in write.columns}, insert)
        counts.append(select(func.count()).select_from(statement.returning(literal_column("1")).cte()))
    # Counting the parts one after another makes them run, and so take their locks, in the order written.
    return Compiled(select(*(count.scalar_subquery() for count in counts)), postgres=True)


def array_name(position: int, column: str) -> str:
    return f"{column}_{position}_array"


def _array(name: str, column: ColumnElement[Any]) -> ColumnElement[Any]:
    if _travels_as_text(column):
        return cast(bindparam(name, type_=Text), ARRAY(column.type))
    return bindparam(name, type_=ARRAY(Text() if column.type.python_type is str else column.type))


@cache
def _travels_as_text(column: ColumnElement[Any]) -> bool:
    """asyncpg asks of each number in an array whether it is itself an array, which takes longer than printing it."""
    return column.type.python_type in (int, bool)


def array_value(column: ColumnElement[Any], values: list[Any]) -> list[Any] | str:
    if not _travels_as_text(column):
        return values
    # Both kinds of column take 1 and 0.
    listed = orjson.dumps(values, default=int).decode().replace("true", "1").replace("false", "0")
    return "{" + listed[1:-1] + "}"


@cache
def for_sqlite(write: Write) -> tuple[str, list[str]]:
    """The statement for one row, and the columns whose values it takes, in order."""
    given: dict[str, ColumnElement[Any]] = {name: bindparam(f"given_{name}") for name in write.columns}
    compiled = Compiled(_statement(write, given, sqlite.insert(write.table).values(given)), postgres=False)
    return compiled.sql, [name.removeprefix("given_") for name in compiled.names]


def _statement(
    write: Write, given: Mapping[str, ColumnElement[Any]], insert: postgresql.Insert | sqlite.Insert
) -> UpdateBase:
    table = write.table
    key = [column.name for column in table.primary_key]
    others = [name for name in write.columns if name not in key]
    matches = [table.c[name] == given[name] for name in key]
    match write.verb:
        case Verb.INSERT:
            return insert
        case Verb.INSERT_NEW:
            return insert.on_conflict_do_nothing()
        case Verb.PUT:
            return insert.on_conflict_do_update(
                index_elements=key, set_={n: insert.excluded[n] for n in others}
            )
        case Verb.ADD:
            totals = {}
            for name in others:
                old, new = table.c[name], insert.excluded[name]
                totals[name] = case((new > old, new), else_=old) if name in write.greatest else old + new
            return insert.on_conflict_do_update(index_elements=key, set_=totals)
        case Verb.UPDATE:
            return update(table).where(*matches).values({name: given[name] for name in others})
        case Verb.DELETE:
            return delete(table).where(*matches)
