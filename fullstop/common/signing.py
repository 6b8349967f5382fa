"""Signed, expiring tokens, for a run's links and the dashboard's sign-in."""

import hmac

from fullstop.common import clock

SIGN_IN = "sign-in"


def sign(secret: str, subject: str, expires: int) -> str:
    """`expires` is in seconds since 1970."""
    return f"{expires}.{hmac.digest(secret.encode(), f'{expires}:{subject}'.encode(), 'sha256').hex()}"


def verify(secret: str, subject: str, token: str) -> bool:
    expires = token.partition(".")[0]
    if not (token.isascii() and expires.isdigit() and len(expires) < 12):
        return False
    fresh = int(expires) * clock.SECOND > clock.now()
    return hmac.compare_digest(token, sign(secret, subject, int(expires))) and fresh


def sign_in_token(api_key: str) -> str:
    """For the link that `serve` prints. It works once, within an hour, and keeps the key out of the output."""
    return sign(api_key, SIGN_IN, clock.now() // clock.SECOND + 3600)
