"""Reading EAGLE-3 heads: their tensors, under one set of names, and their options.

A *fused* layer attends over the token's embedding and the hidden state side by side.
"""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from dist_specdec.config.plan import Draft
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.tensors import (
    Manifest,
    replicated,
    row_parallel,
    vector,
    with_biases,
)
from dist_specdec.drafters.common import draft_heads
from dist_specdec.drafters.eagle3.dialects import Eagle3Config, flat_dialect
from dist_specdec.drafters.method import DraftSource, Method
from dist_specdec.drafters.relatives import refuse_other_class
from dist_specdec.models.common.manifests import layer_tensors
from dist_specdec.models.llama import config as llama

log = logging.getLogger(__name__)

_MIDLAYER = re.compile(r"^midlayer\.(?:(\d+)\.)?")


class _Options(draft_heads.HeadOptions):
    norm_before_residual: bool
    norm_output: bool


@dataclass(frozen=True)
class Eagle3Settings:
    """What the EAGLE-3 drafter needs besides its weights.

    Its optional norms and projections are used if the checkpoint has their tensors.
    """

    target_ids: tuple[int, ...]  # of the head's output rows
    fused_layers: int
    norm_before_residual: bool  # a fused layer's residual is the normed state
    norm_output: bool  # the state that a row hands to the next is normed
    embedding_scale: float


def recognises(config: Mapping[str, Any], tensor_names: Collection[str]) -> bool:
    if "speculators_model_type" in config or "dflash_config" in config:
        return config.get("speculators_model_type") == "eagle3"
    names = map(_numbered, tensor_names)
    return bool(flat_dialect(config)) or "layers.0.hidden_norm.weight" in names


def read(source: DraftSource) -> Draft[Eagle3Settings]:
    folder, target = source.folder, source.target
    raw = folder.json("config.json")
    stored = {_numbered(name): tensor for name, tensor in folder.tensors().items()}
    with folder.named_in_errors():
        refuse_other_class(raw, "eagle3")
        config = Eagle3Config(raw, folder.tensors(), len(target.shape.layers))
        shape, flags = config.shape, config.flags
        configured = {
            "norm_before_residual": flags.norm_before_residual,
            "norm_output": flags.norm_output or flags.return_hidden_post_norm,
        }
        options = source.parse_options(_Options, **configured)
        listed, origin = config.taps()
        taps = draft_heads.choose_taps(options, listed, target.shape)
        tap_width = flags.target_hidden_size or shape.hidden
        flags.speculators_config.check_target(target.shape, tap_width, shape.vocab, taps)
    origin = "a draft option" if options.taps else origin
    wiring = {
        "dialect": config.dialect,
        "taps": f"{draft_heads.describe_taps(taps)} ({origin})",
    }
    log.info("EAGLE-3 reads %s", wiring["taps"])

    # NVIDIA's heads have no `fc` over a single tap, and speculators' do.
    fc = stored.get("fc.weight")
    projects = flags.use_aux_hidden_state and bool(fc or len(taps) > 1 or not config.flat)
    input_width = shape.hidden
    if projects:
        input_width = fc.shape[-1] if fc else len(taps) * tap_width
    if input_width != len(taps) * tap_width:
        reader = "fc.weight" if projects else "with no fc, its first layer"
        raise folder.error(
            f"{reader} takes {input_width} inputs, "
            f"but taps {list(taps)} give {len(taps) * tap_width}"
        )
    body = _layers(config) | (_projection(config, len(taps), tap_width) if projects else {})
    rename = partial(_rename, config.fused_layers, stored)
    head = draft_heads.match_head(folder, target, shape, body, flags.draft_vocab_size, rename)
    settings = Eagle3Settings(
        target_ids=head.target_ids,
        fused_layers=config.fused_layers,
        norm_before_residual=options.norm_before_residual,
        norm_output=options.norm_output,
        embedding_scale=options.embedding_scale or 1.0,
    )
    if config.assumes_theta:
        log.info("The head's config has no rope_theta, so it is taken to be 10000")
    return Draft(
        method="eagle3",
        checkpoint=head.checkpoint,
        settings=settings,
        quantize=options.quantizes,
        suggested_chain=flags.speculators_config.suggested_chain,
        taps=taps,
        lookahead=1,
        wiring=wiring | head.wiring | _describe(config, settings),
        rewirings=draft_heads.tap_rewirings(taps, target.shape)
        | _rewirings(settings, target.shape),
    )


def _numbered(stored: str) -> str:
    """A stored name, with SafeAILab's `midlayer` as a numbered layer."""
    return _MIDLAYER.sub(lambda found: f"layers.{found[1] or 0}.", stored)


def _rename(fused_layers: int, names: Collection[str], stored: str) -> str:
    """The manifest's name. A layer that is not fused is Llama's, whatever its norm is called."""
    name = _numbered(stored)
    found = re.fullmatch(r"layers\.(\d+)\.hidden_norm\.weight", name)
    stock = name.replace("hidden_norm", "input_layernorm")
    return stock if found and int(found[1]) >= fused_layers and stock not in names else name


def _layers(config: Eagle3Config) -> Manifest:
    """The tensors of the head's layers and final norm."""
    shape, flags = config.shape, config.flags
    tensors = {"norm.weight": vector(shape.hidden)}
    for index in range(len(shape.layers)):
        fused = index < config.fused_layers
        norms = (*llama.NORMS, "hidden_norm") if fused else llama.NORMS
        tensors |= layer_tensors(shape, index, norms, inputs=2 if fused else 1)
    if flags.eh_proj_before_attn:
        tensors["enorm.weight"] = vector(shape.hidden)
        tensors["eh_proj.weight"] = replicated(shape.hidden, 2 * shape.hidden)
    attention = ("q_a_proj", "kv_a_proj", "o_proj") if shape.layers[0].latent else ("",)
    biased = {
        **{f".self_attn.{module}": config.attention_bias for module in attention},
        ".mlp.": config.mlp_bias,
        "eh_proj.": flags.eh_proj_bias,
    }
    parts = [part for part, has_bias in biased.items() if has_bias]
    return with_biases(
        tensors, lambda name: len(tensors[name].shape) == 2 and any(p in name for p in parts)
    )


def _projection(config: Eagle3Config, taps: int, width: int) -> Manifest:
    """The tensors that turn `taps` states of this width into one feature."""
    hidden, flags = config.shape.hidden, config.flags
    tensors = {"fc.weight": row_parallel(hidden, taps * width)}
    if flags.bias:
        tensors["fc.bias"] = vector(hidden)
    if flags.norm_before_fc:
        tensors["input_norm.weight"] = vector(taps * width)
    if flags.fc_norm:
        tensors |= {f"fc_norm.{index}.weight": vector(width) for index in range(taps)}
    return tensors


def _describe(config: Eagle3Config, settings: Eagle3Settings) -> dict[str, str]:
    layers = len(config.shape.layers)
    found = {
        "embedding scale": f"{settings.embedding_scale:g}",
        "layers": f"{layers} {config.shape.architecture}, {settings.fused_layers} of them fused",
        "residual": "normed" if settings.norm_before_residual else "not normed",
        "carried state": "normed" if settings.norm_output else "not normed",
    }
    return found | ({"rope": "theta 10000, assumed"} if config.assumes_theta else {})


def _rewirings(settings: Eagle3Settings, target: ModelShape) -> draft_heads.Rewirings:
    found: draft_heads.Rewirings = {}
    if settings.fused_layers:
        normed = not settings.norm_before_residual
        found[f"residual {'' if normed else 'not '}normed"] = {"norm_before_residual": normed}
    normed = not settings.norm_output
    found[f"carried state {'' if normed else 'not '}normed"] = {"norm_output": normed}
    return found | draft_heads.scale_rewirings(settings.embedding_scale, target)


METHOD = Method(
    name="eagle3",
    read=read,
    drafter="dist_specdec.drafters.eagle3.drafter:Eagle3",
    recognises=recognises,
)
