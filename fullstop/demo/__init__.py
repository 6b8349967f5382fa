"""What `fullstop demo` runs on: example rules, sample history and a simulated provider."""

from pathlib import Path

RULES_FILE = Path(__file__).parent / "rules.yaml"
