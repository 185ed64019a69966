"""DSpark: a DFlash block, whose logits a small Markov head corrects from left to right."""
