"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_TYPES: dict[str, Any] = {
    "text": sa.Text().with_variant(sa.Text(collation="C"), "postgresql"),
    "int": sa.BigInteger(),
    "bool": sa.Boolean(),
    "bytes": sa.LargeBinary(),
}


def _table(name: str, columns: str, **options: Any) -> None:
    """A column is `name:type`, with `!` after it for the primary key and `?` if it can be NULL."""
    made = []
    for column in columns.split():
        label, kind = column.rstrip("!?").split(":")
        made.append(
            sa.Column(
                label,
                _TYPES[kind],
                primary_key=column[-1] == "!",
                nullable=column[-1] == "?",
                autoincrement=False,
            )
        )
    op.create_table(name, *made, **options)


def _index(name: str, table: str, columns: str, where: str | None = None) -> None:
    condition = sa.text(where) if where else None
    op.create_index(name, table, columns.split(), postgresql_where=condition, sqlite_where=condition)


def upgrade() -> None:
    _table(
        "rules",
        "id:text! position:text spec:text version:text daily_cap:int? daily_budget:int? timezone:text"
        " reuse_seconds:int schedule:text? next_run_at:int? last_tick:text? skipped_ticks:int deleted:bool"
        " updated_at:int",
    )
    _index("rules_due", "rules", "next_run_at", "next_run_at IS NOT NULL")
    _index("rules_listed", "rules", "position")
    _table("versions", "id:text! rule_id:text source:text")
    _table(
        "runs",
        "id:text! rule_id:text key:text job_id:text version:text probe:text? status:text digest:text?"
        " labels:text batch_id:text? resumed_from:text? resumed_as:text? webhook:text? day:text"
        " claim:text? cost:int unpriced_calls:int billed_calls:int size:int created_at:int started_at:int?"
        " finished_at:int? error:text? images:text outputs:text inputs:text",
    )
    _index("runs_failed", "runs", "id", "error IS NOT NULL")
    _index("runs_of_batch", "runs", "batch_id id", "batch_id IS NOT NULL")
    _index("runs_of_inputs", "runs", "digest id")
    _index("runs_of_job", "runs", "job_id id")
    _index("runs_of_key", "runs", "key id", "key <> ''")
    _index("runs_of_rule", "runs", "rule_id id")
    _table(
        "markers",
        "job_id:text! run_id:text rule_id:text key:text state:text batch_id:text? worker_id:text?"
        " enqueued_at:int",
    )
    _index("markers_held", "markers", "batch_id run_id", "state = 'held'")
    _index("markers_queued", "markers", "enqueued_at", "state = 'queued'")
    _index("markers_released", "markers", "batch_id", "batch_id IS NOT NULL AND state <> 'held'")
    _index("markers_running", "markers", "worker_id", "state = 'running'")
    _table(
        "calls",
        "id:text! run_id:text rule_id:text key:text labels:text step:text outcome:text provider:text"
        " model:text finish_reason:text? max_tokens:int? items:int? input_tokens:int? cached_tokens:int?"
        " output_tokens:int? reasoning_tokens:int? cost:int? reserved:int latency_ms:int? request_id:text?"
        " day:text gated:bool settled:bool created_at:int blocks:text? message:text? rejected_text:text?",
    )
    _index("calls_failed", "calls", "id", "message IS NOT NULL")
    _index("calls_of_rule", "calls", "rule_id id")
    _index("calls_of_run", "calls", "run_id")
    _table("days", "id:text! runs:int started:int spent:int reserved:int")
    _table("gates", "id:text! in_flight:int next_at:int spacing:int slowed_at:int")
    _table(
        "batches",
        "id:text! rule_id:text provider:text queued:int running:int succeeded:int failed:int"
        " cancelled:int cost:int unpriced_calls:int width:int recent:text paused:text?",
    )
    _index("batches_active", "batches", "id", "queued + running > 0")
    _table("workers", "id:text! concurrency:int lease_until:int")
    _table("requests", "id:text! digest:text run_id:text created_at:int")
    _index("requests_by_age", "requests", "created_at")
    _table("images", "id:text! run_id:text media_type:text data:bytes")
    _index("images_of_run", "images", "run_id")
    _table("deliveries", "run_id:text! attempts:int due_at:int")
    _index("deliveries_due", "deliveries", "due_at")
    _table("deltas", "id:text! entries:text")
    _table(
        "rollups",
        "cube:text! period:int! rule_id:text! step:text! provider:text! model:text! outcome:text!"
        " label:text! calls:int input_tokens:int output_tokens:int reasoning_tokens:int cost:int"
        " wasted_cost:int unpriced_calls:int latency_ms:int",
        sqlite_with_rowid=False,
    )
    _table(
        "peaks",
        "day:int! rule_id:text! step:text! provider:text! model:text! outcome:text! max_tokens:int!"
        " items:int! calls:int output_tokens:int reasoning_tokens:int peak:int last_at:int",
    )
    _table("reasoners", "model:text!")
    _table("secrets", "id:text! value:text")
    if op.get_bind().dialect.name == "postgresql":
        # Room on the page lets a row be updated in place.
        for table, fill in (("runs", 70), ("calls", 80), ("rollups", 80), ("days", 20), ("batches", 20)):
            op.execute(f"ALTER TABLE {table} SET (fillfactor = {fill})")
        # These churn while staying small, which the default thresholds notice late.
        for table in ("markers", "deltas", "deliveries"):
            op.execute(
                f"ALTER TABLE {table} SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000)"
            )
