"""What a call cost, and the most it can cost. The list prices are those bundled with genai-prices."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, Tier, TieredPrices

from fullstop.common import clock
from fullstop.common.money import UNITS_PER_USD
from fullstop.providers.presets import Price, Provider

_UNITS_PER_TOKEN = Decimal(UNITS_PER_USD // 10**6)
# What a request asks for, or a response names, that changes the price.
_VARIANT = {
    "service_tier": "service_tier",
    "serviceTier": "service_tier",
    "speed": "speed",
    "inference_geo": "geo",
}
# For the models whose entry in the list lacks the tier.
_TIER_FACTORS = {("openai", "flex"): "0.5", ("google", "flex"): "0.5", ("google", "priority"): "1.8"}
_US_ONLY_FACTOR = Decimal("1.1")
# What OpenAI, Anthropic and Google all publish for a line of a batch.
_BATCH_FACTOR = Decimal("0.5")
# OpenAI's discounts for a background call that may take this long. No response names the window.
_WINDOW_FACTORS = {"2h": Decimal("0.7"), "8h": Decimal("0.6")}
# Anthropic's cache rates, as shares of the input rate.
_CACHE_SHARES = {"cache_read": Decimal("0.1"), "cache_write": Decimal("1.25"), "cache_write_1h": Decimal(2)}


@dataclass(slots=True)
class Usage:
    """Counts that mean the same on every wire. None is a count the provider did not report."""

    input_tokens: int | None = None  # includes the cached, written and image tokens
    output_tokens: int | None = None  # includes the reasoning and image tokens
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    cache_write_tokens: int = 0
    long_cache_write_tokens: int = 0  # the part of the writes that is kept for an hour
    input_image_tokens: int = 0
    output_image_tokens: int = 0
    web_searches: int = 0
    # Set when a model other than the arm's did this part of the work.
    model: str | None = None
    # The provider counts these tokens and charges nothing for them.
    free: bool = False


class Tariff:
    """One arm's price: the user's own if given, otherwise the list price at the time of the call."""

    def __init__(
        self, provider: Provider, model: str, price: Price | None, params: Mapping[str, Any]
    ) -> None:
        self._price_list = provider.price_list
        self._model = model
        options = params.get("background_options")
        window = options.get("completion_window") if isinstance(options, dict) else None
        self._factor = provider.price_factor * _WINDOW_FACTORS.get(str(window), 1)
        self._asked = _variant(params)
        self._per_image = price.image if price else None
        self._price, self._wire = price, provider.wire

    @cached_property
    def _own(self) -> "Rates | None":
        """A cache rate that the user left out is the same share of the input rate as at list price."""
        if self._price is None or self._price.input is None:
            return None
        shares = _CACHE_SHARES if self._wire == "anthropic" else {}
        listed = _list_rates(self._price_list, self._model, (), Decimal(1), _minute())
        if listed and (plain := _rate(listed, "input", 0)):
            shares = {kind: _rate(listed, kind, 0) / plain for kind in _CACHE_SHARES if kind in listed}
        given = self._price.model_dump(exclude_none=True, exclude={"image"})
        return {kind: self._price.input * share for kind, share in shares.items()} | given

    def cost(
        self, parts: list[Usage], images: int, served: Mapping[str, Any] | None = None, batch: bool = False
    ) -> int | None:
        """`served` has the tier, speed and place that the response names. They win over those asked for.

        `batch` says how the call was sent, since most providers' batch lines name the ordinary tier.
        """
        if self._per_image is not None and images:
            return math.ceil(self._per_image * images * UNITS_PER_USD * (_BATCH_FACTOR if batch else 1))
        total = Decimal(0)
        variant = self._asked | _variant(served) if served else self._asked
        for usage in parts:
            if usage.free:
                continue
            rates = self._rates(usage.model, variant, batch)
            if rates is None or usage.input_tokens is None or usage.output_tokens is None:
                return None
            total += _charge(rates, usage, usage.input_tokens, usage.output_tokens)
        return math.ceil(total * _UNITS_PER_TOKEN) if parts else None

    def worst_case(
        self, input_tokens: int, output_tokens: int, images: int, batch: bool = False
    ) -> int | None:
        if self._per_image is not None and images:
            return self.cost([], images, batch=batch)
        if (rates := self._rates(None, self._asked, batch)) is None:
            return None
        inputs = ("input", "cache_write", "cache_write_1h", "input_image")
        outputs = ("output", "output_image") if images else ("output",)
        rate_in, rate_out = (max(_rate(rates, k, input_tokens) for k in kinds) for kinds in (inputs, outputs))
        return math.ceil((input_tokens * rate_in + output_tokens * rate_out) * _UNITS_PER_TOKEN)

    def _rates(self, model: str | None, variant: dict[str, str], batch: bool) -> "Rates | None":
        if self._own and (model is None or _undated(model) == _undated(self._model)):
            return (
                {kind: _scaled(rate, _BATCH_FACTOR) for kind, rate in self._own.items()}
                if batch
                else self._own
            )
        if batch:
            variant = variant | {"service_tier": "", "processing": "batch"}
        return _list_rates(
            self._price_list, model or self._model, tuple(variant.items()), self._factor, _minute()
        )


Rates = dict[str, Decimal | TieredPrices]


def _variant(named: Mapping[str, Any]) -> dict[str, str]:
    return {word: str(named[name]).lower() for name, word in _VARIANT.items() if named.get(name)}


def _undated(model: str) -> str:
    return re.sub(r"[-@](\d{8}|latest)$", "", model)


def _minute() -> int:
    """Some list prices change with the date or the time of day, always on a whole minute."""
    return clock.now() // clock.MINUTE


def listed_models(provider: Provider) -> list[str]:
    """The names on the provider's price list, but for models that only take input, such as embeddings."""
    lists = (found for found in get_snapshot().providers if found.id == provider.price_list)
    now = datetime.now(UTC)
    return [model.id for found in lists for model in found.models if model.get_prices(now, {}).output_mtok]


@lru_cache(maxsize=4096)
def _listed(price_list: str, model: str) -> ModelInfo | None:
    try:
        return get_snapshot().find_provider_model(model, None, price_list, None)[1]
    except LookupError:
        # The list has Bedrock's older models only under their long ids.
        long_id = re.compile(rf"(regional\.)?{re.escape(model)}-(\d{{8}}-v)?\d:\d")
        lists = (found for found in get_snapshot().providers if found.id == price_list == "aws")
        return next((listed for aws in lists for listed in aws.models if long_id.fullmatch(listed.id)), None)


@lru_cache(maxsize=4096)
def _list_rates(
    price_list: str | None, model: str, variant: tuple[tuple[str, str], ...], factor: Decimal, minute: int
) -> Rates | None:
    if price_list is None or (listed := _listed(price_list, model)) is None:
        return None
    if model.endswith(":free"):
        return {"input": Decimal(0)}
    context = dict(variant)
    price: ModelPrice = listed.get_prices(datetime.fromtimestamp(minute * 60, UTC), dict(variant))
    tier = context.get("service_tier", "")
    if not any(known.when.get("service_tier") == tier for known in listed.price_variants or ()):
        factor *= Decimal(_TIER_FACTORS.get((price_list, tier), 1))
    in_batch = context.get("processing") == "batch"
    if in_batch and not any(known.when.get("processing") == "batch" for known in listed.price_variants or ()):
        factor *= _BATCH_FACTOR
    if context.get("geo") == "us":
        factor *= _US_ONLY_FACTOR
    rates = {
        name.removesuffix("_mtok"): _scaled(rate, factor) if name.endswith("_mtok") else rate
        for name, rate in vars(price).items()
        if rate is not None
    }
    return rates if "input" in rates else None


def _scaled(rate: Decimal | TieredPrices, factor: Decimal) -> Decimal | TieredPrices:
    if isinstance(rate, TieredPrices):
        return TieredPrices(
            rate.base * factor, [Tier(tier.start, tier.price * factor) for tier in rate.tiers]
        )
    return rate * factor


def _rate(rates: Rates, kind: str, input_tokens: int, default: Decimal = Decimal(0)) -> Decimal:
    rate = rates.get(kind, default)
    if isinstance(rate, TieredPrices):
        return next((tier.price for tier in reversed(rate.tiers) if input_tokens > tier.start), rate.base)
    return rate


def _charge(rates: Rates, usage: Usage, tokens_in: int, tokens_out: int) -> Decimal:
    """In millionths of a dollar. A kind of token with no rate of its own costs the plain rate."""
    long_writes = min(usage.long_cache_write_tokens, usage.cache_write_tokens)
    inputs = {
        "cache_read": usage.cached_tokens or 0,
        "cache_write_1h": long_writes,
        "cache_write": usage.cache_write_tokens - long_writes,
        "input_image": usage.input_image_tokens,
    }
    total = usage.web_searches * 1000 * _rate(rates, "web_searches_kcount", tokens_in)
    for side, left, kinds in (
        ("input", tokens_in, inputs),
        ("output", tokens_out, {"output_image": usage.output_image_tokens}),
    ):
        plain = _rate(rates, side, tokens_in)
        for kind, count in kinds.items():
            if count := min(count, left):
                total += count * _rate(rates, kind, tokens_in, plain)
                left -= count
        total += left * plain
    return total
