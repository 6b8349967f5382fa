"""Making a provider's words safe to store and show. Some error bodies echo the key, whole or in part."""

import re

from fullstop.providers.presets import Provider

_MARK = "[redacted]"
_WORD = re.compile(r"[\w*.+/=~-]{8,}")
_LOOKS_LIKE_A_KEY = re.compile(r"\w\*{3,}|\*{3,}\w|^(sk-|gsk_|xai-|AIza|ya29\.)")
_FRAGMENT = 10


class Redactor:
    def __init__(self, provider: Provider, token: str | None) -> None:
        given = [
            secret.get_secret_value() for secret in (provider.api_key, *provider.headers.values()) if secret
        ]
        self._secrets = [secret for secret in (*given, token) if secret]

    def exact(self, text: str) -> str:
        for secret in self._secrets:
            # A stand-in such as "x" or "ollama" is no secret, and replacing it would garble the text.
            if len(secret) >= 8:
                text = text.replace(secret, _MARK)
        return text

    def word(self, text: str) -> str:
        """A name or an id: one short line."""
        text = self.exact(text)[:200]
        return text if text.isprintable() else ascii(text)[1:-1]

    def text(self, text: str) -> str:
        """A message: one line, with nothing that resembles a key."""
        text = " ".join(_WORD.sub(self._hide, self.exact(text)[:1500]).split())
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)

    def _hide(self, found: re.Match[str]) -> str:
        word = found[0]
        pieces = (word[i : i + _FRAGMENT] for i in range(len(word) - _FRAGMENT + 1))
        echoed = any(piece in secret for piece in pieces for secret in self._secrets)
        return _MARK if echoed or _LOOKS_LIKE_A_KEY.search(word) else word
