"""Mistral's dense models."""
