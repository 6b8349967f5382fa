"""Lists, newest first. A cursor is the id of the last item shown."""

from dataclasses import dataclass, field
from typing import Any, Self

from fullstop.store.tx import Row, Tx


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
    rows = tx.rows(sql, limit=limit + 1, **where.params)
    return rows[:limit], rows[limit - 1][order] if len(rows) > limit else None
