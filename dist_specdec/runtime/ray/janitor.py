"""Giving back what an engine holds in a cluster, even if its owner never closes it."""

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Any

import ray

from dist_specdec.runtime.ray.driver_actor import Post
from dist_specdec.runtime.ray.ledger import erase_ledger

_CHECK_S = 1


def release(posts: Sequence[Post]) -> None:
    """Remove an engine's placement groups and its ledger, once its drivers are dead."""
    for post in posts:
        with contextlib.suppress(ValueError):  # its driver has removed it
            ray.util.remove_placement_group(ray.util.get_placement_group(post.group_name))
    erase_ledger(posts[0].engine)


class Janitor:
    """An actor that outlives an engine's owner, to call `release` when the drivers have gone.

    Ray kills the drivers with their owner, but keeps their placement groups until the job ends. An
    owner that is itself an actor or a task, as in Ray Data, may end long before that.
    """

    def __init__(self, drivers: Sequence[Any], posts: Sequence[Post]) -> None:
        threading.Thread(target=self._watch, args=(drivers, posts), daemon=True).start()

    def _watch(self, drivers: Sequence[Any], posts: Sequence[Post]) -> None:
        for driver in drivers:
            with contextlib.suppress(ray.exceptions.ActorDiedError):
                while True:  # a call is retried for as long as Ray restarts the actor
                    ray.get(driver.endpoint.options(max_task_retries=-1).remote())
                    time.sleep(_CHECK_S)
        release(posts)
        ray.kill(ray.get_runtime_context().current_actor)
