"""What the tables are made of."""

from enum import StrEnum
from typing import Annotated, Any, Self

from sqlalchemy import BigInteger, CheckConstraint, Text, text
from sqlmodel import Field, SQLModel

# Byte order makes ids sort by time under any locale, and compares fastest.
TEXT = Text().with_variant(Text(collation="C"), "postgresql")
AS_TEXT = Field(sa_type=TEXT)

String = Annotated[str, AS_TEXT]
OptionalString = Annotated[str | None, AS_TEXT]
StringKey = Annotated[str, Field(sa_type=TEXT, primary_key=True)]
Number = Annotated[int, Field(sa_type=BigInteger)]
OptionalNumber = Annotated[int | None, Field(sa_type=BigInteger)]
NumberKey = Annotated[int, Field(sa_type=BigInteger, primary_key=True)]


class Row(SQLModel):
    # Pydantic's own version only tracks which fields were set, at five times the cost.
    __setattr__ = object.__setattr__  # type: ignore[assignment]

    def clone(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__.copy()
        return twin


def where(condition: str) -> dict[str, Any]:
    """The options that make an index partial, on both databases."""
    return {"postgresql_where": text(condition), "sqlite_where": text(condition)}


def one_of(table: str, column: str, states: type[StrEnum]) -> CheckConstraint:
    listed = ", ".join(f"'{state}'" for state in states)
    return CheckConstraint(f"{column} IN ({listed})", name=f"{table}_{column}_check")
