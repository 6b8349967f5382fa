"""The stated limits on input, each above what users really bring. docs/guarantees.md lists them."""

from typing import Any

BODY_BYTES = 64 * 2**20
RULE_BYTES = 2 * 2**20
RESPONSE_BYTES = 64 * 2**20
# A page of a list ends early once its runs hold this much.
PAGE_BYTES = 16 * 2**20
NESTING = 64
JSON_VALUES = 2_000_000
PROMPT_CHARACTERS = 8_000_000
# One unit is a character handled. Every operation and list item costs TEMPLATE_STEP more.
TEMPLATE_WORK = 150_000_000
TEMPLATE_STEP = 300
MAX_TOKENS = 10_000_000
BATCH_ITEMS = 1000
WAIT_SECONDS = 60


def check_shape(value: Any) -> None:
    """Refuse parsed JSON or YAML that is too deep or has too many values, aliases counted in full."""
    level, count = [value], 0
    for _ in range(NESTING + 1):
        containers = [v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)]
        if not containers:
            return
        count += sum(map(len, containers))
        if count > JSON_VALUES:
            raise ValueError(f"holds more than {JSON_VALUES:,} values")
        level = [item for container in containers for item in container]
    raise ValueError(f"is nested more than {NESTING} levels deep")
