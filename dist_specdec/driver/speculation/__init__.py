"""How many drafts each sequence gets in a round, and from where. Start at speculator.py."""
