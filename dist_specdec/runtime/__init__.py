"""Runtimes. They start processes and carry messages; the loop is the same in all."""
