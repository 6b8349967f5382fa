"""Calls that a provider keeps until a worker collects them: lines of its batch API, and background calls."""

from .anthropic import AnthropicBatches
from .gemini import GeminiBatches
from .openai import OpenAIBatches
from .protocol import BatchApi

# By the provider's wire.
BATCH_APIS: dict[str, type[BatchApi]] = {
    "chat": OpenAIBatches,
    "responses": OpenAIBatches,
    "anthropic": AnthropicBatches,
    "gemini": GeminiBatches,
}
