"""A separate small language model."""

from functools import partial

import torch

from dist_specdec.cache.kv import KvCache
from dist_specdec.config.plan import Draft
from dist_specdec.drafters.common.chain import ChainDrafter
from dist_specdec.layers.shard import Shard
from dist_specdec.models.common.decoder import Decoder
from dist_specdec.models.registry import ARCHITECTURES


def load_model(shard: Shard, draft: Draft, target_vocab: int) -> Decoder:
    shape = draft.checkpoint.shape
    ids = torch.arange(min(shape.vocab, target_vocab))  # never propose a row the target lacks
    return ARCHITECTURES[shape.architecture](shard, shape, ids)


class ModelDrafter(ChainDrafter):
    def __init__(self, shard: Shard, draft: Draft, cache: KvCache, target_vocab: int) -> None:
        model = load_model(shard, draft, target_vocab)
        run = partial(model.forward, cache, ())
        super().__init__(shard, draft, model.vocabulary, target_vocab, run)
