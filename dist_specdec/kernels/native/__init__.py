"""The tuned CPU kernels: C, compiled for this machine on first use."""
