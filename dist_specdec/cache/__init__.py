"""KV pools and other per-sequence state on a rank."""
