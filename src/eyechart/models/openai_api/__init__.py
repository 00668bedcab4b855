"""Models behind an OpenAI-compatible API: `openai:MODEL`, `azure:DEPLOYMENT` and `gemini:MODEL`."""

from eyechart.models.openai_api.backend import OpenAIBackend

__all__ = ["OpenAIBackend"]
