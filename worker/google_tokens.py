"""Access tokens for Vertex AI, refreshed shortly before they expire."""

import asyncio
from typing import Any

from fullstop.errors import ProviderError
from fullstop.rules.plan import ArmPlan

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class GoogleTokens:
    def __init__(self) -> None:
        self._credentials: Any = None
        self._refreshing = asyncio.Lock()

    async def token(self, arm: ArmPlan) -> str | None:
        """None for an arm that needs none."""
        if arm.provider.auth != "google" or arm.provider.api_key:
            return None
        async with self._refreshing:
            if self._credentials is None or not self._credentials.valid:
                try:
                    await asyncio.to_thread(self._refresh)
                except Exception as error:
                    fix = (
                        "Install Fullstop with its `vertex` extra."
                        if isinstance(error, ImportError)
                        else "Set GOOGLE_APPLICATION_CREDENTIALS for the worker."
                    )
                    message = (
                        f"No Google token for {arm.model} ({type(error).__name__}). {fix} Nothing was sent."
                    )
                    raise ProviderError(message, provider=arm.provider.name, model=arm.name) from None
            return str(self._credentials.token)

    def _refresh(self) -> None:
        import google.auth
        from google.auth.transport.requests import Request

        self._credentials = self._credentials or google.auth.default(scopes=[_SCOPE])[0]
        self._credentials.refresh(Request())
