"""Making and checking the schema. Alembic is the only way it is made."""

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from fullstop.store.tx import Tx


def _config() -> Config:
    config = Config()
    config.set_main_option("script_location", "fullstop.migrations:.")
    return config


def migrate(tx: Tx) -> None:
    tx.serialize("migrate")
    config = _config()
    config.attributes["connection"] = tx.connection
    command.upgrade(config, "head")


def is_behind(tx: Tx) -> bool:
    """A revision this release does not know is a newer one, as during a rolling deploy."""
    current = MigrationContext.configure(tx.connection).get_current_revision()
    _head, *older = (script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions())
    return current is None or current in older
