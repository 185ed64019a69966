"""Drafters, and a batch of unlike requests, for the tests of recorded rounds."""

from tests.builders import random_ids
from tests.drafters.logit_oracles import ASSISTANT, DFLASH
from tests.support import GEMMA, GEMMA_HEAD

DRAFTS = {"eagle3": GEMMA_HEAD, "model": GEMMA, "assistant": ASSISTANT, "dflash": DFLASH}
REQUESTS = [
    {"prompt": random_ids(40, 0), "chain": 4},
    {"prompt": random_ids(7, 1), "chain": 1, "temperature": 0.8, "top_k": 20, "top_p": 0.9},
    {"prompt": random_ids(90, 2), "chain": 0, "temperature": 1, "top_p": 0.9, "min_p": 0.01},
    {"prompt": random_ids(33, 3), "chain": 2, "frequency_penalty": 1, "min_tokens": 9},
    {"prompt": random_ids(16, 4), "chain": 3, "temperature": 1, "repetition_penalty": 1.3},
]
