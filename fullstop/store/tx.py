"""A transaction, with set-based writes that take one statement however many rows they touch.

Statements are written in PostgreSQL's dialect, and three of its phrases are reworded for SQLite.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache, lru_cache
from typing import Any

import orjson
from sqlalchemy import Connection, CursorResult, Table
from sqlalchemy.dialects import postgresql
from sqlmodel import SQLModel

from fullstop.store import tables  # noqa: F401  (registers the tables)

Row = dict[str, Any]
_POSTGRES_NOW = "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000000 AS BIGINT)"
_SQLITE_NOW = "CAST((julianday('now') - 2440587.5) * 86400000000 AS BIGINT)"


class Tx:
    def __init__(self, connection: Connection, replay: bool = False) -> None:
        self.connection = connection
        self.postgres = connection.dialect.name == "postgresql"
        # An earlier try of this same work may have been committed without our hearing of it.
        self.replay = replay

    def run(self, sql: str, /, **params: Any) -> CursorResult[*tuple[Any, ...]]:
        statement, names = _prepare(sql, self.postgres)
        values = [params[name] for name in names]
        if not self.postgres:
            values = [orjson.dumps(v).decode() if isinstance(v, list) else v for v in values]
        return self.connection.exec_driver_sql(statement, [tuple(values)])

    def rows(self, sql: str, /, **params: Any) -> list[Row]:
        result = self.run(sql, **params)
        names = list(result.keys())
        return [dict(zip(names, row, strict=True)) for row in result.all()]

    def column(self, sql: str, /, **params: Any) -> list[Any]:
        return list(self.run(sql, **params).scalars().all())

    def value(self, sql: str, /, **params: Any) -> Any:
        return self.run(sql, **params).scalar()

    def get(self, table: str, key: str, columns: str = "*", lock: bool = False) -> Row | None:
        return self.fetch(table, [key], columns, lock).get(key)

    def fetch(
        self, table: str, keys: Iterable[str], columns: str = "*", lock: bool = False
    ) -> dict[str, Row]:
        """Rows by primary key. Locks are taken in key order, so two fetches cannot deadlock."""
        if not (wanted := list(keys)):
            return {}
        key = _key(table)[0]
        sql = f"SELECT {columns} FROM {table} WHERE {key} = ANY(:keys)"
        return {
            row[key]: row
            for row in self.rows(f"{sql} ORDER BY {key} FOR UPDATE" if lock else sql, keys=wanted)
        }

    def lock_counters(self, table: str, keys: Collection[str]) -> dict[str, Row]:
        """Lock rows of counters, making those that do not exist yet at zero."""
        zeros = dict.fromkeys(_table(table).columns.keys(), 0)
        self.add(table, [zeros | {"id": key} for key in keys])
        return self.fetch(table, keys)

    def serialize(self, name: str) -> None:
        """Wait until no other transaction holds `name`. On SQLite every write already does."""
        if self.postgres:
            self.run("SELECT pg_advisory_xact_lock(hashtext(:name))", name=f"fullstop.{name}")

    def insert(self, table: str, rows: Iterable[Row], on_conflict: str = "") -> None:
        self._write("insert", table, rows, on_conflict)

    def put(self, table: str, row: Row) -> None:
        key = _key(table)[0]
        changes = ", ".join(f"{name} = excluded.{name}" for name in row if name != key)
        self.insert(table, [row], f"ON CONFLICT ({key}) DO UPDATE SET {changes}")

    def add(self, table: str, rows: Iterable[Row], greatest: tuple[str, ...] = ()) -> None:
        """Add each row's numbers to the stored row, making it if need be. Locks in key order."""
        key = _key(table)
        self.insert(table, sorted(rows, key=lambda row: [row[k] for k in key]), _adding(table, greatest))

    def update(self, table: str, rows: Iterable[Row]) -> None:
        self._write("update", table, rows, "")

    def delete(self, table: str, keys: Iterable[Row], condition: str = "") -> None:
        self._write("delete", table, keys, condition)

    def _write(self, verb: str, table: str, rows: Iterable[Row], tail: str) -> None:
        shapes: dict[tuple[str, ...], list[tuple[Any, ...]]] = defaultdict(list)
        for row in rows:
            shapes[tuple(row)].append(tuple(row.values()))
        for columns, values in shapes.items():
            sql = _bulk(verb, table, columns, tail, self.postgres)
            arrays = [tuple(map(list, zip(*values, strict=True)))] if self.postgres else values
            self.connection.exec_driver_sql(sql, arrays)


@lru_cache(maxsize=2048)
def _prepare(sql: str, postgres: bool) -> tuple[str, list[str]]:
    sql = sql.replace("DATABASE_NOW", _POSTGRES_NOW if postgres else _SQLITE_NOW)
    if not postgres:
        sql = re.sub(r"= ANY\((:\w+)\)", r"IN (SELECT value FROM json_each(\1))", sql)
        sql = re.sub(r"FOR UPDATE( SKIP LOCKED)?", "", sql)
    names = list(dict.fromkeys(re.findall(r":(\w+)", sql)))
    return re.sub(r":(\w+)", lambda m: f"{'$' if postgres else '?'}{names.index(m[1]) + 1}", sql), names


def _table(name: str) -> Table:
    return SQLModel.metadata.tables[name]


@cache
def _key(table: str) -> list[str]:
    return [column.name for column in _table(table).primary_key]


@cache
def _adding(table: str, greatest: tuple[str, ...]) -> str:
    changes = [
        f"{c} = CASE WHEN excluded.{c} > {table}.{c} THEN excluded.{c} ELSE {table}.{c} END"
        if c in greatest
        else f"{c} = {table}.{c} + excluded.{c}"
        for c in (column.name for column in _table(table).columns if not column.primary_key)
    ]
    return f"ON CONFLICT ({', '.join(_key(table))}) DO UPDATE SET {', '.join(changes)}"


@cache
def _bulk(verb: str, table: str, columns: Sequence[str], tail: str, postgres: bool) -> str:
    """PostgreSQL gets each column as one array. SQLite, being in the process, gets row after row."""
    names = ", ".join(columns)
    if postgres:
        dialect = postgresql.dialect()  # type: ignore[no-untyped-call]
        types = [_table(table).c[name].type.compile(dialect).split()[0] for name in columns]
        arrays = ", ".join(f"${i}::{kind}[]" for i, kind in enumerate(types, 1))
        given = f"unnest({arrays}) AS given({names})"
        value = {name: f"given.{name}" for name in columns}
    else:
        value = {name: f"?{i}" for i, name in enumerate(columns, 1)}
    if verb == "insert":
        source = f"SELECT * FROM {given}" if postgres else f"VALUES ({', '.join(value.values())})"
        return f"INSERT INTO {table} ({names}) {source} {tail}"
    match = " AND ".join(f"{table}.{name} = {value[name]}" for name in _key(table))
    if verb == "delete":
        return f"DELETE FROM {table} {f'USING {given}' if postgres else ''} WHERE {match} {tail}"
    changes = ", ".join(f"{name} = {value[name]}" for name in columns if name not in _key(table))
    return f"UPDATE {table} SET {changes} {f'FROM {given}' if postgres else ''} WHERE {match}"
