"""Prometheus metrics. They are read from the database, so they cover every worker and survive restarts."""

from collections.abc import Iterable, Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from fullstop.common.money import UNITS_PER_USD
from fullstop.ledger import reports, rollups
from fullstop.runs import overview
from fullstop.runtime import Runtime

_LABELS = ["provider", "model", "outcome"]


async def render(runtime: Runtime) -> bytes:
    found = await reports.rollup(runtime, rollups.RollupQuery(_LABELS))
    return generate_latest(_Snapshot(await runtime.database.read(overview.activity), found))


class _Snapshot(Collector):
    def __init__(self, activity: overview.Activity, found: rollups.Rollup) -> None:
        self._activity, self._items = activity, found.items

    def collect(self) -> Iterable[Metric]:
        return [*self._gauges(), *self._counters()]

    def _gauges(self) -> Iterator[Metric]:
        now = self._activity
        pending = sum(sums.calls for (*_, outcome), sums in self._items.items() if outcome == "pending")
        for name, value, text in (
            ("queue_depth", now.queued, "Runs waiting for a worker."),
            ("queue_age_seconds", now.queue_age_seconds, "Age of the oldest run waiting for a worker."),
            ("held_runs", now.held, "Batch runs waiting for their window."),
            ("live_runs", now.running, "Runs in a worker's hands."),
            ("pending_calls", pending, "Calls in flight."),
            ("workers", now.workers, "Workers with a live lease."),
            ("paused_batches", len(now.paused_batches), "Batches that have paused themselves."),
            ("webhooks_waiting", now.webhooks_waiting, "Webhooks not yet accepted."),
        ):
            yield GaugeMetricFamily(f"fullstop_{name}", text, value)

    def _counters(self) -> Iterator[Metric]:
        calls = CounterMetricFamily("fullstop_calls", "Calls by outcome.", labels=_LABELS)
        tokens = CounterMetricFamily(
            "fullstop_tokens", "Output includes reasoning.", labels=[*_LABELS, "kind"]
        )
        cost = CounterMetricFamily("fullstop_cost_usd", "Known cost.", labels=_LABELS)
        unpriced = CounterMetricFamily("fullstop_unpriced_calls", "Calls with no known cost.", labels=_LABELS)
        latency = SummaryMetricFamily("fullstop_call_latency_seconds", "Time of calls.", labels=_LABELS)
        for (provider, model, outcome), sums in self._items.items():
            if outcome != "pending":
                labels = [provider, model, outcome]
                calls.add_metric(labels, sums.calls)
                tokens.add_metric([*labels, "input"], sums.input_tokens)
                tokens.add_metric([*labels, "output"], sums.output_tokens)
                tokens.add_metric([*labels, "reasoning"], sums.reasoning_tokens)
                cost.add_metric(labels, sums.cost / UNITS_PER_USD)
                unpriced.add_metric(labels, sums.unpriced_calls)
                latency.add_metric(labels, sums.calls, sums.latency_ms / 1000)
        yield from (calls, tokens, cost, unpriced, latency)
