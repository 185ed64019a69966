"""From options to a checked plan: what goes on which rank, and whether it fits."""
