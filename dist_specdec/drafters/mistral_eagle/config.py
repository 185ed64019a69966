"""Mistral Large 3's EAGLE head: `norm(layers(eagle_linear([embedding; final state])))`.

That is an EAGLE-3 head with one tap and no fused layer, so the same drafter runs it.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from dist_specdec.checkpoint.mistral_layout import MODEL_TYPE
from dist_specdec.config.plan import FINAL, Draft
from dist_specdec.config.tensors import (
    replicated,
)
from dist_specdec.drafters.common import draft_heads
from dist_specdec.drafters.eagle3.config import Eagle3Settings
from dist_specdec.drafters.method import DraftSource, Method
from dist_specdec.errors import ConfigError
from dist_specdec.models.common.manifests import decoder_tensors
from dist_specdec.models.llama import config as llama
from dist_specdec.models.mistral_large_3 import config as mistral_large_3

_STORED, _MIX = "eagle_linear.weight", "eh_proj.weight"


def recognises(config: Mapping[str, Any], tensor_names: Collection[str]) -> bool:
    """A params.json with the head's projection beside it, or with no tensors to go by."""
    return config.get("model_type") == MODEL_TYPE and (not tensor_names or _STORED in tensor_names)


def read(source: DraftSource) -> Draft[Eagle3Settings]:
    folder, target = source.folder, source.target
    options = source.parse_options(draft_heads.HeadOptions)
    taps = draft_heads.choose_taps(options, [FINAL], target.shape)
    if len(taps) != 1:
        raise ConfigError(f"this head reads one tap, not {list(taps)}")
    raw, stored = folder.config(), folder.tensors()
    with folder.named_in_errors():
        shape = replace(mistral_large_3.read_shape(raw), tied_head=False)  # `lm_head` decides
        draft_heads.SpeculatorsSection().check_target(target.shape, shape.hidden, shape.vocab, taps)
    if stored and (experts := next(filter(None, shape.experts), None)):
        # A head's params.json may repeat its target's `moe` section, whatever layers it has.
        routed = (f"model.layers.{n}.mlp.gate.weight" in stored for n in range(len(shape.layers)))
        shape = replace(shape, experts=tuple(experts if each else None for each in routed))
    body = decoder_tensors(shape, llama.NORMS) | {_MIX: replicated(shape.hidden, 2 * shape.hidden)}
    head = draft_heads.match_head(folder, target, shape, body, None, _rename)
    settings = Eagle3Settings(
        target_ids=head.target_ids,
        fused_layers=0,
        norm_before_residual=False,
        norm_output=True,
        embedding_scale=options.embedding_scale or 1.0,
    )
    normed = taps == (FINAL,)
    return Draft(
        method="eagle",
        checkpoint=head.checkpoint,
        settings=settings,
        quantize=options.quantizes,
        taps=taps,
        lookahead=1,
        wiring={
            "dialect": "Mistral",
            "taps": draft_heads.describe_taps(taps),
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


METHOD = Method(
    name="eagle",
    read=read,
    drafter="dist_specdec.drafters.eagle3.drafter:Eagle3",
    recognises=recognises,
)
