"""From options to a checked plan, before any process is started."""

import logging
from dataclasses import replace

from tokenizers import Tokenizer

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.checkpoint.quantization.slicing import check_slices
from dist_specdec.config.caches import CacheGroup, declare_groups, size_pools
from dist_specdec.config.options import MAX_CHAIN, Options
from dist_specdec.config.plan import Checkpoint, Draft, Plan
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.sharding import Placement
from dist_specdec.config.tensors import EMBEDDING
from dist_specdec.drafters import registry
from dist_specdec.drafters.method import DraftSource, Method
from dist_specdec.drafters.suffix import config as suffix
from dist_specdec.errors import ConfigError
from dist_specdec.models.reading import read_decoder, read_shape
from dist_specdec.text.tokenizer import check_same_tokens, has_tokenizer, load_tokenizer

log = logging.getLogger(__name__)


def make_plan(options: Options, needs_tokenizer: bool = True) -> Plan:
    """Read and check the target and the drafter, and lay them out on ranks.

    Whatever can be checked comes before the target's weights, which may be a long download.
    """
    has_drafter = registry.draft_ranks(options) > 0
    method = registry.named_method(options)
    random = options.load_format == "random"
    folder = Folder(options.target, random)
    shape = read_shape(folder)
    _check_target(options, shape)
    if method:
        _check_method_suits(method, options.method, shape)
    if shape.encoder:  # NLLB is published only as a pickle
        folder = Folder(options.target, random, pickles=True)
    tokenizer_folder = Folder(options.tokenizer_path) if options.tokenizer_path else folder
    loaded = load_tokenizer(tokenizer_folder) if needs_tokenizer else None
    tokenizer = loaded.tokenizer if loaded else None
    draft_folder = None
    if has_drafter and options.draft and (method is None or method.recognises):
        draft_folder = Folder(options.draft, random, pickles=True)

    target = read_decoder(folder)
    if loaded:  # a fine-tune may name its end of turn nowhere else
        target = replace(target, stop_ids=target.stop_ids | loaded.eos_ids(shape.vocab))
    matching = suffix.read(options, beside_drafter=has_drafter)
    if target.has_drafter and options.method != "mtp":
        log.info("Skipping the target's MTP modules; --method mtp drafts with them")
    source = DraftSource(draft_folder or folder, target, options, suffix.other_options(options))
    draft = None
    if draft_folder:
        draft = _read_draft_checkpoint(source, method, tokenizer)
    elif method:
        draft = method.read(source)
    return replace(lay_out(options, target, draft, str(tokenizer_folder.path)), suffix=matching)


def _read_draft_checkpoint(
    source: DraftSource, wanted: Method | None, tokenizer: Tokenizer | None
) -> Draft:
    """The drafter in a checkpoint of its own, once it is known to go with the target."""
    folder, target = source.folder, source.target.shape
    method = registry.recognise(folder, wanted)
    _check_method_suits(method, method.name, target)
    draft = method.read(source)
    shape = draft.checkpoint.shape
    if (shape.encoder or target.encoder) and shape.architecture != target.architecture:
        raise ConfigError(
            f"a {shape.architecture} model cannot draft for a {target.architecture} target; "
            "an encoder-decoder model pairs only with one of its own family"
        )
    if tokenizer and has_tokenizer(folder):
        check_same_tokens(tokenizer, folder)
    elif tokenizer and shape.vocab != target.vocab:
        raise folder.error(
            "its vocabulary size is not the target's, and it has no tokenizer.json to compare"
        )
    return draft


def lay_out(options: Options, target: Checkpoint, draft: Draft | None, tokenizer: str) -> Plan:
    """Place the models on ranks and size their caches."""
    dtype = options.dtype
    if dtype == "auto":
        dtype = "float32" if target.tensors[EMBEDDING].dtype == "F32" else "bfloat16"
    kv_dtype = dtype if options.kv_cache_dtype == "auto" else options.kv_cache_dtype
    item_bytes = {"float8": 1, "bfloat16": 2, "float32": 4}[kv_dtype]

    check_slices("tp", options.tp, target)
    placement = Placement(range(options.tp), _place_draft(options, draft) if draft else range(0))
    in_flight = max(options.max_batch_tokens, 1 + MAX_CHAIN)
    groups = declare_groups(
        target.shape, placement.target, item_bytes, in_flight, draft=False, tokens_ahead=0
    )
    # Enough for the last step's prefill chunks, and two rows for each decoding sequence.
    draft_budget = options.max_batch_tokens + 2 * options.max_batch
    if draft:
        groups += _draft_groups(draft, placement.draft, item_bytes, draft_budget)
    groups, max_seq_len = size_pools(
        groups,
        options.kv_cache_memory,
        target.shape.max_positions,
        options.max_seq_len,
        options.max_batch,
    )
    return Plan(
        options=options,
        target=target,
        draft=draft,
        tokenizer_source=tokenizer,
        dtype=dtype,
        placement=placement,
        cache_groups=tuple(groups),
        max_seq_len=max_seq_len,
        draft_budget=draft_budget,
    )


def _place_draft(options: Options, draft: Draft) -> range:
    """The ranks that hold the drafter: the target's first ones, or others after them."""
    shape = draft.checkpoint.shape
    degree = registry.draft_ranks(options) or options.tp
    _check_degree("draft_tp", degree, shape)
    check_slices("draft_tp", degree, draft.checkpoint)
    first = options.tp if options.draft_placement == "dedicated" else 0
    ranks = range(first, first + degree)
    if shape.borrows_kv and ranks != range(options.tp):
        raise ConfigError(
            f"method {draft.method!r} reads the target's KV cache, so it runs on the target's "
            f"ranks only; use draft_placement colocated, and draft_tp {options.tp} or unset"
        )
    if shape.mamba:  # its state can be taken back within the last pass only
        raise ConfigError("a drafter with Mamba layers is not implemented")
    return ranks


def _draft_groups(draft: Draft, ranks: range, item_bytes: int, budget: int) -> list[CacheGroup]:
    """The drafter's cache groups, if it catches up on at most `budget` rows a step."""
    groups = declare_groups(
        draft.checkpoint.shape,
        ranks,
        item_bytes,
        in_flight=budget + MAX_CHAIN + draft.block,
        draft=True,
        tokens_ahead=draft.lookahead + draft.rewrites,
    )
    return [replace(group, rewrites=draft.rewrites) for group in groups]


def _check_method_suits(method: Method, name: str, target: ModelShape) -> None:
    if target.encoder and not method.drafts_for_encoder_decoders:
        raise ConfigError(
            f"method {name!r} cannot draft for an encoder-decoder target "
            f"({target.architecture}); use a smaller {target.architecture} model, or suffix"
        )


def _check_target(options: Options, shape: ModelShape) -> None:
    _check_degree("tp", options.tp, shape)
    if options.max_seq_len and options.max_seq_len > shape.max_positions:
        raise ConfigError(
            f"max_seq_len is {options.max_seq_len}, but the target supports "
            f"{shape.max_positions} positions"
        )


def _check_degree(option: str, degree: int, shape: ModelShape) -> None:
    """Refuse a TP degree that would leave a rank without a head."""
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
