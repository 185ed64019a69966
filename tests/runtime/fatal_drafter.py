"""A drafter of your own that gets its rank killed, as a lack of memory would, on one prompt."""

import os
import signal

FATAL_PROMPT = [7] * 12


class Fatal:
    def __init__(self, device):
        pass

    def propose(self, requests):
        if any(each.tokens[: len(FATAL_PROMPT)] == FATAL_PROMPT for each in requests):
            os.kill(os.getpid(), signal.SIGKILL)
        return [each.tokens[-1:] for each in requests]
