"""Run by `fullstop migrate`, which supplies the connection, and by `alembic`, which uses DATABASE_URL."""

import asyncio
from typing import Any, Literal

from alembic import context
from sqlalchemy import Connection, Text
from sqlmodel import SQLModel

from fullstop.settings import load_settings
from fullstop.store.database import Database


def _render_text(kind: str, item: Any, _: Any) -> str | Literal[False]:
    return "TEXT" if kind == "type" and isinstance(item, Text) else False


def _run(connection: Connection) -> None:
    context.configure(
        connection=connection,
        target_metadata=SQLModel.metadata,
        render_as_batch=True,
        render_item=_render_text,
    )
    context.run_migrations()


if "connection" in context.config.attributes:
    _run(context.config.attributes["connection"])
else:
    asyncio.run(Database(load_settings()).with_sqlalchemy(_run))
