"""Rendered text that remembers where its template's pieces end. A prompt's fixed part ends at one of them."""

from itertools import accumulate
from typing import Self


class Rendered(str):
    # Where each run of literal text and each expression's value ends.
    ends: list[int]
    # How much of its start is literal text, and so the same in every run.
    constant: int

    @classmethod
    def of(cls, pieces: list[str], constant: int) -> Self:
        text = cls("".join(pieces))
        text.ends = list(accumulate(map(len, pieces)))
        text.constant = constant
        return text
