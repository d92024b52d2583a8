"""Qwen3.5 with experts, and a shared expert, in place of each feed-forward."""

from .qwen3_5 import describe

__all__ = ["describe"]
