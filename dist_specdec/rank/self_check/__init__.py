"""The check that a start on GPUs makes of its kernels, collectives and graphs, before it loads."""

from dist_specdec.rank.self_check.fallbacks import checked_options

__all__ = ["checked_options"]
