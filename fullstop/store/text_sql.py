"""A transaction, with set-based writes that take one statement however many rows they touch.

Statements are written in PostgreSQL's dialect. `= ANY(:list)`, `FOR UPDATE` and `DATABASE_NOW` are reworded
for SQLite.
"""

import json
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from sqlalchemy import Table
from sqlmodel import SQLModel

from fullstop.store import tables  # noqa: F401  (registers the tables)
from fullstop.store.sql import POSTGRES

Row = dict[str, Any]
Verb = Literal["insert", "update", "delete"]


class Write(NamedTuple):
    """The shape of a write. Updates and deletes find their rows by primary key."""

    verb: Verb
    table: str
    columns: tuple[str, ...]
    tail: str

    def sql(self, values: list[str], source: str | None) -> str:
        """`values` has an expression for each column, taken from `source` if there is one."""
        verb, table, columns, tail = self
        if verb == "insert":
            rows = f"SELECT {', '.join(values)} FROM {source}" if source else f"VALUES ({', '.join(values)})"
            return f"INSERT INTO {table} ({', '.join(columns)}) {rows} {tail}"
        value = dict(zip(columns, values, strict=True))
        match = " AND ".join(f"{table}.{name} = {value.pop(name)}" for name in _key(table))
        if verb == "delete":
            return f"DELETE FROM {table} {f'USING {source}' if source else ''} WHERE {match} {tail}"
        changes = ", ".join(f"{name} = {expression}" for name, expression in value.items())
        return f"UPDATE {table} SET {changes} {f'FROM {source}' if source else ''} WHERE {match}"


class TextSql(ABC):
    postgres: bool

    @abstractmethod
    def _send(self, sql: str, values: list[Any]) -> Sequence[Any]: ...

    def text_run(self, sql: str, /, **params: Any) -> Sequence[Any]:
        if self.postgres:
            now = "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000000 AS BIGINT)"
        else:
            now = "CAST((julianday('now') - 2440587.5) * 86400000000 AS BIGINT)"
            sql = re.sub(r"= ANY\((:\w+)\)", r"IN (SELECT value FROM json_each(\1))", sql)
            sql = re.sub(r"FOR UPDATE( SKIP LOCKED)?", "", sql)
            params = {k: json.dumps(v) if isinstance(v, list) else v for k, v in params.items()}
        sql, names = numbered(sql.replace("DATABASE_NOW", now), "$" if self.postgres else "?")
        return self._send(sql, [params[name] for name in names])

    def text_write(self, write: Write, rows: list[tuple[Any, ...]]) -> None:
        if not self.postgres:
            for row in rows:
                self._send(write.sql([f"?{i + 1}" for i in range(len(row))], None), list(row))
            return
        columns = table_named(write.table).c
        types = (columns[name].type.compile(POSTGRES).split()[0] for name in write.columns)
        arrays = ", ".join(f"${i + 1}::{kind}[]" for i, kind in enumerate(types))
        given = f"unnest({arrays}) AS given({', '.join(write.columns)})"
        self._send(
            write.sql([f"given.{name}" for name in write.columns], given), list(zip(*rows, strict=True))
        )

    def text_each(self, parameter: str) -> str:
        """A table of a list of texts, in a column named `value`."""
        if self.postgres:
            return f"(SELECT unnest(CAST(:{parameter} AS TEXT[])) AS value)"
        return f"json_each(:{parameter})"

    def text_rows(self, sql: str, /, **params: Any) -> list[Row]:
        found = self.text_run(sql, **params)
        names = list(found[0].keys()) if found else []
        return [dict(zip(names, row, strict=True)) for row in found]

    def text_column(self, sql: str, /, **params: Any) -> list[Any]:
        return [row[0] for row in self.text_run(sql, **params)]

    def text_value(self, sql: str, /, **params: Any) -> Any:
        return self.text_run(sql, **params)[0][0]

    def text_get(self, table: str, key: str, columns: str = "*", lock: bool = False) -> Row | None:
        return self.text_fetch(table, [key], columns, lock).get(key)

    def text_fetch(
        self, table: str, keys: Iterable[str], columns: str = "*", lock: bool = False
    ) -> dict[str, Row]:
        """Rows by primary key. Locks are taken in key order, so two fetches cannot deadlock."""
        if not (wanted := list(keys)):
            return {}
        key = _key(table)[0]
        sql = f"SELECT {columns} FROM {table} WHERE {key} = ANY(:keys)"
        return {
            row[key]: row
            for row in self.text_rows(f"{sql} ORDER BY {key} FOR UPDATE" if lock else sql, keys=wanted)
        }

    def text_lock_counters(self, table: str, keys: Collection[str]) -> dict[str, Row]:
        """Lock rows of counters, making those that do not exist yet at zero."""
        zeros = dict.fromkeys(table_named(table).columns.keys(), 0)
        self.text_add(table, [zeros | {"id": key} for key in keys])
        return self.text_fetch(table, keys)

    def text_insert(self, table: str, rows: Iterable[Row], on_conflict: str = "") -> None:
        self.text_shapes("insert", table, rows, on_conflict)

    def text_put(self, table: str, row: Row) -> None:
        key = _key(table)[0]
        changes = ", ".join(f"{name} = excluded.{name}" for name in row if name != key)
        self.text_insert(table, [row], f"ON CONFLICT ({key}) DO UPDATE SET {changes}")

    def text_add(self, table: str, rows: Iterable[Row], greatest: tuple[str, ...] = ()) -> None:
        """Add each row's numbers to the stored row, making it if need be. Locks in key order."""
        key = _key(table)
        self.text_insert(table, sorted(rows, key=lambda row: [row[k] for k in key]), _adding(table, greatest))

    def text_update(self, table: str, rows: Iterable[Row]) -> None:
        self.text_shapes("update", table, rows, "")

    def text_delete(self, table: str, keys: Iterable[Row], condition: str = "") -> None:
        self.text_shapes("delete", table, keys, condition)

    def text_shapes(self, verb: Verb, table: str, rows: Iterable[Row], tail: str) -> None:
        shapes: dict[tuple[str, ...], list[tuple[Any, ...]]] = defaultdict(list)
        for row in rows:
            shapes[tuple(row)].append(tuple(row.values()))
        for columns, values in shapes.items():
            self.text_write(Write(verb, table, columns, tail), values)


def numbered(sql: str, mark: str) -> tuple[str, list[str]]:
    """Turn `:name` parameters into numbered ones, and give the names in order."""
    names = list(dict.fromkeys(re.findall(r":(\w+)", sql)))
    return re.sub(r":(\w+)", lambda found: f"{mark}{names.index(found[1]) + 1}", sql), names


def table_named(name: str) -> Table:
    return SQLModel.metadata.tables[name]


@cache
def _key(table: str) -> list[str]:
    return [column.name for column in table_named(table).primary_key]


@cache
def _adding(table: str, greatest: tuple[str, ...]) -> str:
    changes = [
        f"{c} = CASE WHEN excluded.{c} > {table}.{c} THEN excluded.{c} ELSE {table}.{c} END"
        if c in greatest
        else f"{c} = {table}.{c} + excluded.{c}"
        for c in (column.name for column in table_named(table).columns if not column.primary_key)
    ]
    return f"ON CONFLICT ({', '.join(_key(table))}) DO UPDATE SET {', '.join(changes)}"
