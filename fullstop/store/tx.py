"""A transaction: statements written with SQLAlchemy, typed rows, and writes of many rows in one statement."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar, TypeVarTuple

from sqlalchemy import ClauseElement, Select, Text, bindparam, func, select

from fullstop.store.bulk import Verb, Write
from fullstop.store.rows import R, shape_of
from fullstop.store.sql import among, compiled
from fullstop.store.tables.base import Row

T = TypeVar("T")
Columns = TypeVarTuple("Columns")
_SHARE = select(func.pg_advisory_xact_lock_shared(func.hashtext(bindparam("name", type_=Text))))


class Tx(ABC):
    postgres: bool
    # True if an earlier try of this same work may have been committed without an acknowledgement.
    replay = False

    @abstractmethod
    def _send(self, sql: str, values: list[Any]) -> Sequence[Any]: ...

    @abstractmethod
    def _write(self, write: Write, rows: Sequence[dict[str, Any]]) -> None: ...

    @abstractmethod
    def serialize(self, name: str) -> None:
        """Wait until no other transaction holds `name`."""

    def share(self, name: str) -> None:
        """Hold `name` together with other transactions, so that `serialize` waits for all of them."""
        if self.postgres:
            self.execute(_SHARE, name=f"fullstop.{name}")

    def execute(self, statement: ClauseElement, /, **params: Any) -> Sequence[Any]:
        """`params` fill the statement's `bindparam`s. Gives its rows, which are read by position."""
        found = compiled(statement, self.postgres)
        return self._send(found.sql, found.values(params))

    def rows(self, statement: Select[*Columns], /, **params: Any) -> Sequence[tuple[*Columns]]:
        return self.execute(statement, **params)

    def column(self, statement: Select[T], /, **params: Any) -> list[T]:
        return [row[0] for row in self.execute(statement, **params)]

    def value(self, statement: Select[T], /, **params: Any) -> T:
        return self.column(statement, **params)[0]

    def load(self, row_type: type[R], statement: ClauseElement, /, **params: Any) -> list[R]:
        """The statement must select `columns_of(row_type)` first."""
        return list(map(shape_of(row_type).row, self.execute(statement, **params)))

    def fetch(self, row_type: type[R], keys: Iterable[str], lock: bool = False) -> dict[str, R]:
        """Rows by primary key. Locks are taken in key order, so two fetches cannot deadlock."""
        if not (wanted := list(keys)):
            return {}
        (key,) = shape_of(row_type).key
        return {vars(row)[key]: row for row in self.load(row_type, _by_key(row_type, lock), keys=wanted)}

    def get(self, row_type: type[R], key: str, lock: bool = False) -> R | None:
        return self.fetch(row_type, [key], lock).get(key)

    def insert(self, rows: Iterable[Row]) -> None:
        self._write_rows(Verb.INSERT, list(rows))

    def insert_new(self, rows: Iterable[Row]) -> None:
        """Insert the rows that do not exist yet."""
        self._write_rows(Verb.INSERT_NEW, list(rows))

    def put(self, rows: Iterable[Row]) -> None:
        """Insert the rows, or replace those that exist."""
        self._write_rows(Verb.PUT, list(rows))

    def add(self, rows: Iterable[Row], greatest: Sequence[Any] = ()) -> None:
        """Add each row's numbers to the stored row, making it if need be. Locks are taken in key order."""
        if listed := list(rows):
            shape = shape_of(type(listed[0]))
            write = Write(Verb.ADD, shape.table, shape.names, tuple(column.key for column in greatest))
            self._write(write, [vars(row) for row in sorted(listed, key=attrgetter(*shape.key))])

    def update(self, rows: Iterable[Row], *columns: Any) -> None:
        """Store the rows' values of these columns, or of all their columns if none is named."""
        if listed := list(rows):
            shape = shape_of(type(listed[0]))
            names = (*shape.key, *[column.key for column in columns]) if columns else shape.names
            self._write(Write(Verb.UPDATE, shape.table, names), list(map(vars, listed)))

    def delete(self, row_type: type[Row], keys: Iterable[str]) -> None:
        shape = shape_of(row_type)
        (key,) = shape.key
        if rows := [{key: value} for value in keys]:
            self._write(Write(Verb.DELETE, shape.table, shape.key), rows)

    def _write_rows(self, verb: Verb, rows: list[Row]) -> None:
        if rows:
            shape = shape_of(type(rows[0]))
            self._write(Write(verb, shape.table, shape.names), list(map(vars, rows)))


@cache
def _by_key(row_type: type[Row], lock: bool) -> ClauseElement:
    shape = shape_of(row_type)
    (key,) = shape.table.primary_key
    statement = select(*shape.columns).where(among(key, "keys"))
    return statement.order_by(key).with_for_update() if lock else statement
