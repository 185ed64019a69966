"""Reading checkpoints. On-disk dialects end here; only `weights` loads torch."""
