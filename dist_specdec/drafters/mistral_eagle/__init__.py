"""Mistral Large 3's EAGLE head."""
