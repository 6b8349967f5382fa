"""Lists, newest first. A cursor is the id of the last item shown."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from sqlalchemy import select

from fullstop.store.rows import R, shape_of
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx


@dataclass
class Where:
    conditions: list[str] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)

    def add(self, condition: str, value: Any = True) -> Self:
        """`?` in the condition stands for the value. A value of None leaves the condition out."""
        if value is not None:
            name = f"p{len(self.params)}"
            self.params[name] = value
            self.conditions.append(condition.replace("?", f":{name}"))
        return self

    def label(self, tx: Tx, name: str, value: str) -> Self:
        return self.add(f"{label_sql(tx, name)} = ?", value)

    def __str__(self) -> str:
        return " AND ".join(self.conditions) or "TRUE"


def label_sql(tx: Tx, name: str) -> str:
    """`name` must have been checked against `LABEL_NAME`."""
    return (
        f"(CAST(labels AS JSON) ->> '{name}')" if tx.postgres else f"""json_extract(labels, '$."{name}"')"""
    )


def page(
    tx: Tx, table: str, where: Where, limit: int, cursor: str | None, columns: str = "*", order: str = "id"
) -> tuple[list[Row], str | None]:
    where.add(f"{order} < ?", cursor)
    sql = f"SELECT {columns} FROM {table} WHERE {where} ORDER BY {order} DESC LIMIT :limit"
    rows = tx.text_rows(sql, limit=limit + 1, **where.params)
    return rows[:limit], rows[limit - 1][order] if len(rows) > limit else None


def newest_first(
    tx: Tx, row_type: type[R], conditions: Iterable[Any], limit: int, cursor: str | None, order: Any = None
) -> tuple[list[R], str | None]:
    """A page of the rows that meet the conditions, and the cursor of the next. `order` defaults to the id."""
    shape = shape_of(row_type)
    order = shape.table.c.id if order is None else order
    statement = select(*shape.columns).where(*conditions).order_by(order.desc()).limit(limit + 1)
    rows = tx.load(row_type, statement if cursor is None else statement.where(order < cursor))
    return rows[:limit], vars(rows[limit - 1])[order.key] if len(rows) > limit else None
