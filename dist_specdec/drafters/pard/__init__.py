"""PARD: a small language model that drafts a whole chain in one pass."""
