"""Statements that look up many keys or spans of time in an index, whatever the planner would guess."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    ColumnElement,
    FromClause,
    Join,
    Table,
    bindparam,
    func,
    literal,
    literal_column,
    select,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from fullstop.store.sql import by_database
from fullstop.store.tx import Tx


class Lookup(Join):
    """A join that finds the right table's rows for each left row in turn.

    Left to itself, a planner may read all of history to find a few hundred periods.
    """

    inherit_cache = True


@compiles(Lookup)
def _compile_lookup(join: Lookup, compiler: SQLCompiler, **options: Any) -> str:
    assert join.onclause is not None
    left, table = compiler.process(join.left, **options), compiler.process(join.right, **options)
    condition = compiler.process(join.onclause, **options | {"asfrom": False})
    # Neither database reorders its form of the join.
    if compiler.dialect.name == "sqlite":
        return f"{left} CROSS JOIN {table} ON {condition}"
    return f"{left} CROSS JOIN LATERAL (SELECT * FROM {table} WHERE {condition} OFFSET 0) AS {table}"


def numbers(tx: Tx, names: Sequence[str], rows: list[tuple[int, ...]]) -> FromClause:
    """Rows of whole numbers as a table. There must be at least one."""
    if tx.postgres:
        arrays = (literal(list(column), ARRAY(BigInteger)) for column in zip(*rows, strict=True))
        return func.unnest(*arrays).table_valued(*names).render_derived()
    each = func.json_each(bindparam(None, rows)).table_valued("value")
    columns = (func.json_extract(each.c.value, f"$[{i}]").label(name) for i, name in enumerate(names))
    # A limit makes SQLite read each row once, and not once for each row that is joined to it.
    return select(*columns).limit(len(rows)).subquery()


def made_between(table: Table, since: ColumnElement[int], until: ColumnElement[int]) -> ColumnElement[bool]:
    return (table.c.id >= _first_id_at(since)) & (table.c.id < _first_id_at(until))


def _first_id_at(moment: ColumnElement[int]) -> ColumnElement[str]:
    """`clock.first_id_at`, in SQL."""
    return by_database(
        postgres=func.lpad(func.to_hex(moment), literal_column("14"), "0"),
        sqlite=func.printf("%014x", moment),
    )
