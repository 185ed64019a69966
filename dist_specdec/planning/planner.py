"""From options to a checked plan, before anything is started."""

import logging
from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.checkpoint.quantization.slicing import check_cuts
from dist_specdec.config.caches import declare_groups, size_pools
from dist_specdec.config.options import MAX_CHAIN, Options
from dist_specdec.config.plan import Checkpoint, Draft, Plan, SuffixMatching
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.sharding import Placement
from dist_specdec.config.validation import Settings, unknown, validate
from dist_specdec.drafters.assistant import config as assistant
from dist_specdec.drafters.dflash import config as dflash
from dist_specdec.drafters.eagle3 import config as eagle3
from dist_specdec.drafters.external import config as external
from dist_specdec.drafters.mistral_eagle import config as mistral_eagle
from dist_specdec.drafters.model import config as draft_model
from dist_specdec.drafters.mtp import config as mtp
from dist_specdec.drafters.pard import config as pard
from dist_specdec.errors import ConfigError
from dist_specdec.models.encoder_decoder import config as encoder_decoder
from dist_specdec.models.reading import read_decoder, read_shape
from dist_specdec.text.tokenizer import check_same_tokens, has_tokenizer, read_tokenizer

log = logging.getLogger(__name__)

METHODS = {
    "assistant": assistant,
    "dflash": dflash,
    "eagle": mistral_eagle,
    "eagle3": eagle3,
    "pard": pard,
    "model": draft_model,
}
_STAND_ALONE = {"pard", "model"}  # either can be forced on the other's checkpoint


def make_plan(options: Options, needs_tokenizer: bool = True) -> Plan:
    if (
        options.method not in (known := ["auto", "none", "mtp", "suffix", *METHODS])
        and not options.external
    ):
        raise ConfigError(unknown("method", options.method, known))
    # Whatever can be checked comes before the target's weights, which may be a long download.
    folder = Folder(options.target, random := options.load_format == "random")
    _check_target(options, shape := read_shape(folder))
    if shape.encoder:  # NLLB is published only as a pickle
        folder = Folder(options.target, random, pickles=True)
    tokenizer_folder = Folder(options.tokenizer_path) if options.tokenizer_path else folder
    tokenizer = read_tokenizer(tokenizer_folder) if needs_tokenizer else None
    drafted = options.method != "none" and not options.external
    draft_folder = (
        Folder(options.draft, random, pickles=True) if options.draft and drafted else None
    )
    target, draft = read_decoder(folder), None
    own = dict(options.draft_option)
    min_match, min_fixed_match = _min_matches(options, own)
    if target.has_drafter and options.method != "mtp":
        log.info("Skipping the target's MTP modules; --method mtp drafts with them")
    if options.external:
        draft = external.read(options, target, own)
    elif options.method == "mtp":
        draft = mtp.read(folder, target, own, options.chain)
    elif draft_folder:
        draft = _read_draft(draft_folder, target, options.method, own)
        if tokenizer and has_tokenizer(draft_folder):
            check_same_tokens(tokenizer, draft_folder)
        elif tokenizer and draft.checkpoint.shape.vocab != target.shape.vocab:
            raise draft_folder.error(
                "its vocabulary size is not the target's, and it has no tokenizer.json to compare"
            )
    plan = lay_out(options, target, draft, str(tokenizer_folder.path))
    return replace(plan, suffix=SuffixMatching(min_match, min_fixed_match) if min_match else None)


class _SuffixSettings(Settings):
    min_match: PositiveInt | None = None


def _min_matches(options: Options, own: dict[str, Any]) -> tuple[int, int]:
    """Takes the suffix drafter's settings out of `own`, which keeps the other drafter's."""
    if options.method == "none" or not (options.boost or options.method == "suffix"):
        return 0, 0
    given = {"min_match": own.pop("min_match", None)} if options.draft_ranks else own
    settings = validate(_SuffixSettings, given, ConfigError, "draft option")
    # A fixed chain has no measured odds to go by, so a match must be long to displace it.
    return settings.min_match or 1, settings.min_match or (4 if options.draft_ranks else 1)


def _read_draft(folder: Folder, target: Checkpoint, wanted: str, own: dict[str, Any]) -> Draft:
    config = folder.signs()
    method = next((name for name, reader in METHODS.items() if reader.recognises(config)), None)
    if method is None:
        raise folder.error(f"{config['speculators_model_type']!r} drafters are not implemented")
    if {wanted, method} <= _STAND_ALONE:
        method = wanted
    if wanted not in ("auto", method):
        raise folder.error(f"this checkpoint suits method {method!r}, not {wanted!r}")
    encoder_decoder.check_method(method, target.shape)
    draft: Draft = METHODS[method].read(folder, target, own)
    encoder_decoder.check_pair(draft.checkpoint.shape, target.shape)
    return draft


def lay_out(options: Options, target: Checkpoint, draft: Draft | None, tokenizer: str) -> Plan:
    """Place the models on ranks and size their caches."""
    dtype = options.dtype
    if dtype == "auto":
        dtype = "float32" if target.tensors["embed_tokens.weight"].dtype == "F32" else "bfloat16"
    item_bytes = 1 if options.kv_cache_dtype == "float8" else 4 if dtype == "float32" else 2

    check_cuts("tp", options.tp, target)
    placement = Placement(range(options.tp), range(0))
    in_flight = max(options.max_batch_tokens, 1 + MAX_CHAIN)
    groups = declare_groups(target.shape, placement.target, item_bytes, in_flight, False, 0)
    # Enough for the last step's prefill chunks, and two rows for each decoding sequence.
    draft_budget = options.max_batch_tokens + 2 * options.max_batch
    if draft:
        shape, degree = draft.checkpoint.shape, options.draft_ranks or options.tp
        _check_degree("draft_tp", degree, shape)
        check_cuts("draft_tp", degree, draft.checkpoint)
        first = options.tp if options.draft_placement == "dedicated" else 0
        placement = Placement(placement.target, range(first, first + degree))
        if shape.borrows_kv and placement.draft != placement.target:
            raise ConfigError(
                f"method {draft.method!r} reads the target's KV cache, so it runs on the target's "
                f"ranks only; use draft_placement colocated, and draft_tp {options.tp} or unset"
            )
        if shape.mamba:  # its state can be taken back within the last pass only
            raise ConfigError("a drafter with Mamba layers is not implemented")
        in_flight = draft_budget + MAX_CHAIN + draft.block
        lookahead = draft.lookahead + draft.rewrites
        drafting = declare_groups(shape, placement.draft, item_bytes, in_flight, True, lookahead)
        groups += [replace(group, rewrites=draft.rewrites) for group in drafting]
    groups, max_seq_len = size_pools(
        groups,
        options.kv_cache_memory,
        target.shape.max_positions,
        options.max_seq_len,
        options.max_batch,
    )
    return Plan(
        options,
        target,
        draft,
        tokenizer,
        dtype,
        placement,
        tuple(groups),
        max_seq_len,
        draft_budget,
    )


def _check_target(options: Options, shape: ModelShape) -> None:
    _check_degree("tp", options.tp, shape)
    encoder_decoder.check_method(options.method, shape)
    if options.max_seq_len and options.max_seq_len > shape.max_positions:
        raise ConfigError(
            f"max_seq_len is {options.max_seq_len}, but the target supports "
            f"{shape.max_positions} positions"
        )


def _check_degree(option: str, degree: int, shape: ModelShape) -> None:
    if shape.mamba and degree > (groups := shape.mamba.groups):
        raise ConfigError(
            f"{option} is {degree}, but that model has {groups} groups of Mamba heads "
            f"and every rank needs one; set {option} to {groups} or less"
        )
    heads = min((layer.heads for layer in shape.layers), default=degree)
    if degree > heads:
        raise ConfigError(
            f"{option} is {degree}, but that model has {heads} attention heads "
            f"and every rank needs one; set {option} to {heads} or less"
        )
