"""EAGLE-3 heads: their tensors, under one set of names, and the options that override a config."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from dist_specdec.checkpoint.folder import TENSOR_NAMES, Folder, Shapes, naming
from dist_specdec.config.plan import Checkpoint, Draft
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.validation import validate
from dist_specdec.drafters.common import draft_heads as heads
from dist_specdec.drafters.eagle3.dialects import HeadConfig, flat_dialect
from dist_specdec.errors import ConfigError
from dist_specdec.models.common.config import layer_tensors
from dist_specdec.models.llama import config as llama

log = logging.getLogger(__name__)

_MIDLAYER = re.compile(r"^midlayer\.(?:(\d+)\.)?")


class _Options(heads.HeadSettings):
    norm_before_residual: bool
    norm_output: bool


@dataclass(frozen=True)
class Eagle3Settings:
    """The optional norms and projections are used if the checkpoint has their tensors."""

    quantize: str
    target_ids: tuple[int, ...]  # of the head's output rows
    fused_layers: int
    norm_before_residual: bool
    norm_output: bool  # the state that a row hands to the next is normed
    embedding_scale: float


def recognises(config: Mapping[str, Any]) -> bool:
    if "speculators_model_type" in config or "dflash_config" in config:
        return config.get("speculators_model_type") == "eagle3"
    names = map(_numbered, config.get(TENSOR_NAMES, ()))
    return bool(flat_dialect(config)) or "layers.0.hidden_norm.weight" in names


def read(folder: Folder, target: Checkpoint, options: Mapping[str, Any]) -> Draft:
    raw = folder.json("config.json")
    stored = {_numbered(name): tensor for name, tensor in folder.tensors().items()}
    with naming(folder):
        config = HeadConfig(raw, stored)
        shape, flags = config.shape, config.flags
        configured = {
            "norm_before_residual": flags.norm_before_residual,
            "norm_output": flags.norm_output or flags.return_hidden_post_norm,
        }
        own = validate(_Options, {**configured, **options}, ConfigError, "draft option")
        listed, origin = config.taps(len(target.shape.layers))
        taps = heads.choose_taps(own, listed, target.shape)
        reads = flags.target_hidden_size or shape.hidden
        flags.speculators_config.check_target(target.shape, reads, shape.vocab, taps)
    wiring = {
        "dialect": config.dialect,
        "taps": f"{heads.describe_taps(taps)} ({'a draft option' if own.taps else origin})",
    }
    log.info("EAGLE-3 reads %s", wiring["taps"])

    # NVIDIA's heads have no `fc` over a single tap, and speculators' do.
    fc = stored.get("fc.weight")
    projects = flags.use_aux_hidden_state and bool(fc or len(taps) > 1 or not config.flat)
    takes = fc.shape[-1] if fc and projects else len(taps) * reads if projects else shape.hidden
    if takes != len(taps) * reads:
        raise folder.error(
            f"{'fc.weight' if projects else 'with no fc, its first layer'} takes {takes} inputs, "
            f"but taps {list(taps)} give {len(taps) * reads}"
        )
    body = _layers(config) | (_projection(config, len(taps), reads) if projects else {})
    rename = partial(_rename, config.fused_layers, stored)
    head = heads.match_head(folder, target, body, shape.hidden, flags.draft_vocab_size, rename)
    settings = Eagle3Settings(
        own.quantize,
        head.target_ids,
        config.fused_layers,
        own.norm_before_residual,
        own.norm_output,
        own.embedding_scale or 1.0,
    )
    if config.assumes_theta:
        log.info("The head's config has no rope_theta, so it is taken to be 10000")
    return Draft(
        method="eagle3",
        checkpoint=Checkpoint(shape, head.tensors),
        settings=settings,
        suggested_chain=flags.speculators_config.suggested_chain,
        taps=taps,
        lookahead=1,
        wiring=wiring | head.wiring | _describe(config, settings),
        rewirings=heads.tap_rewirings(taps, target.shape) | _rewirings(settings, target.shape),
    )


def _numbered(stored: str) -> str:
    return _MIDLAYER.sub(lambda found: f"layers.{found[1] or 0}.", stored)


def _rename(fused_layers: int, names: Collection[str], stored: str) -> str:
    """A layer that is not fused is a stock one, whatever its dialect calls its first norm."""
    name = _numbered(stored)
    found = re.fullmatch(r"layers\.(\d+)\.hidden_norm\.weight", name)
    stock = name.replace("hidden_norm", "input_layernorm")
    return stock if found and int(found[1]) >= fused_layers and stock not in names else name


def _layers(config: HeadConfig) -> Shapes:
    shape, flags = config.shape, config.flags
    tensors: Shapes = {"norm.weight": (shape.hidden,)}
    for index in range(len(shape.layers)):
        fused = index < config.fused_layers
        norms = (*llama.NORMS, "hidden_norm") if fused else llama.NORMS
        tensors |= layer_tensors(shape, index, norms, inputs=1 + fused)
    if flags.eh_proj_before_attn:
        tensors["enorm.weight"] = (shape.hidden,)
        tensors["eh_proj.weight"] = (shape.hidden, 2 * shape.hidden)
    attention = ("q_a_proj", "kv_a_proj", "o_proj") if shape.layers[0].latent else ("",)
    biased = {
        **{f".self_attn.{module}": config.attention_bias for module in attention},
        ".mlp.": config.mlp_bias,
        "eh_proj.": flags.eh_proj_bias,
    }
    return tensors | {
        name.removesuffix("weight") + "bias": size[:1]
        for name, size in tensors.items()
        if len(size) == 2 and any(wanted and part in name for part, wanted in biased.items())
    }


def _projection(config: HeadConfig, taps: int, width: int) -> Shapes:
    hidden, flags = config.shape.hidden, config.flags
    tensors: Shapes = {"fc.weight": (hidden, taps * width)}
    if flags.bias:
        tensors["fc.bias"] = (hidden,)
    if flags.norm_before_fc:
        tensors["input_norm.weight"] = (taps * width,)
    if flags.fc_norm:
        tensors |= {f"fc_norm.{index}.weight": (width,) for index in range(taps)}
    return tensors


def _describe(config: HeadConfig, settings: Eagle3Settings) -> dict[str, str]:
    layers = len(config.shape.layers)
    found = {
        "embedding scale": f"{settings.embedding_scale:g}",
        "layers": f"{layers} {config.shape.architecture}, {settings.fused_layers} of them fused",
        "residual": "normed" if settings.norm_before_residual else "not normed",
        "carried state": "normed" if settings.norm_output else "not normed",
    }
    return found | ({"rope": "theta 10000, assumed"} if config.assumes_theta else {})


def _rewirings(settings: Eagle3Settings, target: ModelShape) -> heads.Rewirings:
    found: heads.Rewirings = {}
    if settings.fused_layers:
        normed = not settings.norm_before_residual
        found[f"residual {'' if normed else 'not '}normed"] = {"norm_before_residual": normed}
    normed = not settings.norm_output
    found[f"carried state {'' if normed else 'not '}normed"] = {"norm_output": normed}
    return found | heads.scale_rewirings(settings.embedding_scale, target)
