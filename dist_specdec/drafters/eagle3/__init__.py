"""EAGLE-3: a draft head that reads the target's hidden states."""
