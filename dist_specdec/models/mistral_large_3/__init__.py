"""Mistral Large 3."""
