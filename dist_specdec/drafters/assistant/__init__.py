"""Gemma 4's assistant: a small model that attends to the target's own KV cache."""
