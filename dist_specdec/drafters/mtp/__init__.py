"""Multi-token prediction: the draft modules inside the target's checkpoint."""
