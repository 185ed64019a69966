"""Suffix drafting: what followed the text's ending before. It runs in the driver."""
