"""Benchmarks and the chaos run. `scripts/bench` runs them; docs/performance.md has the figures."""
