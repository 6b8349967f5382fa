"""Making and checking the schema. Alembic is the only way it is made."""

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection


def _config() -> Config:
    config = Config()
    config.set_main_option("script_location", "fullstop.migrations:.")
    return config


def migrate(connection: Connection) -> None:
    config = _config()
    config.attributes["connection"] = connection
    command.upgrade(config, "head")


def is_behind(connection: Connection) -> bool:
    """A revision this release does not know is a newer one, as during a rolling deploy."""
    current = MigrationContext.configure(connection).get_current_revision()
    _head, *older = (script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions())
    return current is None or current in older
