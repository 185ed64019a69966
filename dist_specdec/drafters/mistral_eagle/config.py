"""Mistral Large 3's EAGLE head: `norm(layers(eagle_linear([embedding; final state])))`.

That is an EAGLE-3 head with one tap and no fused layer, so the same drafter runs it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dist_specdec.checkpoint.folder import TENSOR_NAMES, Folder, naming
from dist_specdec.checkpoint.mistral_layout import MODEL_TYPE
from dist_specdec.config.plan import FINAL, Checkpoint, Draft
from dist_specdec.config.validation import validate
from dist_specdec.drafters.common import draft_heads as heads
from dist_specdec.drafters.eagle3.config import Eagle3Settings
from dist_specdec.errors import ConfigError
from dist_specdec.models.common.config import decoder_tensors
from dist_specdec.models.llama import config as llama
from dist_specdec.models.mistral_large_3 import config as mistral_large_3

_STORED, _MIX = "eagle_linear.weight", "eh_proj.weight"


def recognises(config: Mapping[str, Any]) -> bool:
    """Its params.json is like a model's. With no tensors to go by, it is taken for a head."""
    names = config.get(TENSOR_NAMES)
    return config.get("model_type") == MODEL_TYPE and (not names or _STORED in names)


def read(folder: Folder, target: Checkpoint, options: Mapping[str, Any]) -> Draft:
    own = validate(heads.HeadSettings, options, ConfigError, "draft option")
    taps = heads.choose_taps(own, [FINAL], target.shape)
    if len(taps) != 1:
        raise ConfigError(f"this head reads one tap, not {list(taps)}")
    raw, stored = folder.config(), folder.tensors()
    with naming(folder):
        shape = replace(mistral_large_3.read_shape(raw), tied_head=False)  # `lm_head` decides
        heads.SpeculatorsSection().check_target(target.shape, shape.hidden, shape.vocab, taps)
    if stored and (experts := next(filter(None, shape.experts), None)):
        # A head's params.json may repeat its target's `moe` section, whatever layers it has.
        routed = (f"model.layers.{n}.mlp.gate.weight" in stored for n in range(len(shape.layers)))
        shape = replace(shape, experts=tuple(experts if each else None for each in routed))
    body = decoder_tensors(shape, llama.NORMS) | {_MIX: (shape.hidden, 2 * shape.hidden)}
    head = heads.match_head(folder, target, body, shape.hidden, None, _rename)
    scale = own.embedding_scale or 1.0
    settings = Eagle3Settings(own.quantize, head.target_ids, 0, False, True, scale)
    normed = taps == (FINAL,)
    return Draft(
        method="eagle",
        checkpoint=Checkpoint(shape, head.tensors),
        settings=settings,
        taps=taps,
        lookahead=1,
        wiring={
            "dialect": "Mistral",
            "taps": heads.describe_taps(taps),
            **head.wiring,
            "layers": f"{len(shape.layers)}, {sum(map(bool, shape.experts))} of them with experts",
        },
        rewirings={
            f"the state {'before' if normed else 'after'} the target's final norm": {
                "taps": [len(target.shape.layers) if normed else FINAL]
            }
        },
    )


def _rename(stored: str) -> str | None:
    return _MIX if stored == _STORED else llama.rename(stored)
