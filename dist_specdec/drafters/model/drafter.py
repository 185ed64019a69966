"""A separate small language model."""

from functools import partial

import torch

from dist_specdec.drafters.common.chain import ChainDrafter
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.models.common.decoder import Decoder
from dist_specdec.models.registry import FAMILIES


def load_model(setup: DrafterSetup) -> Decoder:
    """The draft model, limited to the tokens that the target has too."""
    shape = setup.draft.checkpoint.shape
    ids = torch.arange(min(shape.vocab, setup.target_vocab))
    return FAMILIES[shape.architecture].model_class()(setup.shard, shape, ids)


class ModelDrafter(ChainDrafter):
    """Classic speculative decoding: a small model continues the text, a token a pass."""

    def __init__(self, setup: DrafterSetup[None]) -> None:
        model = load_model(setup)
        super().__init__(setup, model.vocabulary, partial(model.forward, setup.cache, ()))
