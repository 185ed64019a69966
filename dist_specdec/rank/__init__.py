"""A rank: one tensor-parallel worker. `loading.py` builds it, and `runner.py` runs its steps."""
