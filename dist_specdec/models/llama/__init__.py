"""Llama, whose layer most other families use too."""
