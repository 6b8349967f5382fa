"""Times, stored as whole microseconds since 1970, and the ids that sort by them."""

import re
import secrets
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

SECOND = 1_000_000
DAY = 86_400 * SECOND
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_last_id = 0


def now() -> int:
    return time.time_ns() // 1000


def to_datetime(moment: int, timezone: str = "UTC") -> datetime:
    return (_EPOCH + moment * _MICROSECOND).astimezone(ZoneInfo(timezone))


def from_datetime(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def rfc3339(moment: int | None) -> str | None:
    if moment is None:
        return None
    return (_EPOCH + moment * _MICROSECOND).isoformat(timespec="microseconds")[:-6] + "Z"


def day_of(moment: int, timezone: str = "UTC") -> str:
    return datetime.fromtimestamp(moment // SECOND, ZoneInfo(timezone)).date().isoformat()


def check_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone; use an IANA name such as Asia/Bangkok") from None
    return name


def parse_moment(text: str, timezone: str = "UTC") -> int:
    """A time, a date (its midnight in `timezone`), or an age such as `90d`."""
    if age := re.fullmatch(r"(\d{1,5})([smhdw])", text, re.ASCII):
        return max(now() - int(age[1]) * _UNITS[age[2]] * SECOND, 0)
    try:
        # An offset's plus arrives as a space when the query was not encoded.
        moment = datetime.fromisoformat(re.sub(r"(?<=:\d\d) (?=\d\d:\d\d$)", "+", text.upper()))
    except ValueError:
        raise ValueError(
            "must be an RFC 3339 time, a date such as 2027-01-31, or an age such as 7d"
        ) from None
    return max(from_datetime(moment if moment.tzinfo else moment.replace(tzinfo=ZoneInfo(timezone))), 0)


def new_id() -> str:
    """An id that starts with its own time, so the primary key also serves as a time index."""
    global _last_id
    _last_id = moment = max(now(), _last_id + 1)
    return f"{moment:014x}{secrets.token_hex(6)}"


def time_of(row_id: str) -> int:
    return int(row_id[:14], 16)


def first_id_at(moment: int) -> str:
    return f"{min(max(moment, 0), 16**14 - 1):014x}"
