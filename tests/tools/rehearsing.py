"""What the rehearsals of `gpu-check` share. A part's processes import this, so it has no torch."""

import ctypes
import logging
import os
import resource
import time
from dataclasses import replace
from functools import partial


def tiny(**changes):
    from dist_specdec.tools.gpu_check.parts import SMALL

    return replace(SMALL, hidden=64, head_dim=16, **changes)


def only(part, *words):
    """The part with just those checks whose names have one of these words."""
    return replace(part, cases=partial(_chosen, part.cases, words))


def _chosen(cases, words, place):
    return [check for check in cases(place) if any(word in check[0] for word in words)]


def scripted(*scripts):
    """A part's cases, in which each rank does what its script names: a word for each check."""
    return partial(_scripted, scripts)


def _scripted(scripts, place):
    for number, word in enumerate(scripts[place.rank].split()):
        if word == "unlisted":
            import a_package_that_nobody_has  # noqa: F401
        yield f"check {number}", partial(_act, word)


def _act(word):
    if word == "fail":
        raise ValueError(f"no good in {os.path.expanduser('~')}/work/model.py")
    if word == "crash":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    if word == "hang":
        time.sleep(3600)
    if word == "warn":
        logging.getLogger("dist_specdec.parallel").warning("Using NCCL, not peer memory")
    if word == "chatter":
        os.write(1, b"a library's banner\n")
    if word == "measure":
        return {"round_ms": 2.5, "pid": os.getpid()}
    return None
