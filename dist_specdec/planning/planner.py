"""From options to a checked plan, before any process is started."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

from tokenizers import Tokenizer

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.checkpoint.quantization.slicing import check_slices
from dist_specdec.config.caches import CacheGroup, declare_groups
from dist_specdec.config.options import MAX_CHAIN, MAX_TREE, Options
from dist_specdec.config.plan import Checkpoint, Draft, Plan
from dist_specdec.config.pools import size_pools
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.sharding import Placement
from dist_specdec.config.tensors import EMBEDDING
from dist_specdec.drafters import registry
from dist_specdec.drafters.common.resizing import may_be_resized
from dist_specdec.drafters.method import DraftSource, Method
from dist_specdec.drafters.suffix import config as suffix
from dist_specdec.errors import ConfigError
from dist_specdec.models.adapting import with_adapter
from dist_specdec.models.reading import read_decoder, read_shape
from dist_specdec.notices import unlogged
from dist_specdec.planning.grouping import (
    check_attention_groups,
    check_expert_groups,
    grouped_draft,
    grouped_target,
    with_default_expert_groups,
)
from dist_specdec.planning.quantizing import quantized
from dist_specdec.planning.sources import Sources
from dist_specdec.text.tokenizer import (
    LoadedTokenizer,
    check_same_tokens,
    has_tokenizer,
    load_tokenizer,
)

log = logging.getLogger(__name__)


def make_plan(
    options: Options, needs_tokenizer: bool = True, commits: Mapping[str, str] | None = None
) -> Plan:
    """Read and check the target and the drafter, lay them out on ranks, and fetch their weights.

    Whatever can be checked comes before the weights, which may be a long download. With the
    `commits` of another plan, hub ids stand for the same files as in that one.
    """
    has_drafter = registry.draft_ranks(options) > 0
    method = registry.named_method(options)
    sources = Sources(options, commits or {})
    sources.open_target()
    shape = read_shape(sources.target)
    _check_target(options, shape)
    if method:
        _check_method_suits(method, options.method, shape)
    tokenizer_folder = sources.open_tokenizer()
    loaded = load_tokenizer(tokenizer_folder) if needs_tokenizer else None
    if has_drafter and options.draft and (method is None or method.recognises):
        sources.open_draft(options.draft)

    def read_and_lay_out() -> Plan:
        target = read_target(options, sources, loaded)
        matching = suffix.read(options, beside_drafter=has_drafter)
        draft = read_draft(options, sources, target, loaded.tokenizer if loaded else None)
        plan = replace(lay_out(options, target, draft, tokenizer_folder.source), suffix=matching)
        if options.tree and plan.why_no_trees:
            raise ConfigError(f"tree cannot be used: {plan.why_no_trees}")
        return plan

    plan = with_tokenizer_in(tokenizer_folder, check_then_download(sources, read_and_lay_out))
    return replace(plan, commits=sources.commits, adapter_source=sources.adapter_source)


def check_then_download(sources: Sources, read: Callable[[], Plan]) -> Plan:
    """The plan that `read` makes of downloaded sources. It first rehearses on their headers."""
    if sources.pending:
        with unlogged():
            read()
        sources.download()
    return read()


def with_tokenizer_in(folder: Folder, plan: Plan) -> Plan:
    """The plan, for whose drivers and servers this folder has the tokenizer."""
    cached = tuple(folder.small_files()) if folder.snapshot else ()
    return replace(plan, tokenizer_source=folder.source, tokenizer_files=cached)


def read_target(options: Options, sources: Sources, loaded: LoadedTokenizer | None) -> Checkpoint:
    """The target as the ranks hold it: with its adapter, and rounded if `quantize` is set."""
    target = quantized(read_decoder(sources.target, sources.adapter), options.quantize)
    if loaded:  # a fine-tune may name its end of turn nowhere else
        target = replace(target, stop_ids=target.stop_ids | loaded.eos_ids(target.shape.vocab))
    return target


def read_draft(
    options: Options, sources: Sources, target: Checkpoint, tokenizer: Tokenizer | None
) -> Draft | None:
    """The drafter that runs on ranks, if there is one."""
    if target.has_drafter and options.method != "mtp":
        log.info("Skipping the target's MTP modules; --method mtp drafts with them")
    method = registry.named_method(options)
    folder = sources.draft or sources.target
    source = DraftSource(folder, target, options, suffix.other_options(options))
    if not sources.draft:
        return method.read(source) if method else None
    draft = _read_draft_checkpoint(source, method, tokenizer)
    if not sources.draft_adapter or folder.random:
        return draft
    if not registry.METHODS[draft.method].stands_alone:
        raise folder.error(
            f"an adapter for a drafter of method {draft.method!r} is not implemented"
        )
    return replace(draft, checkpoint=with_adapter(draft.checkpoint, sources.draft_adapter))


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
    elif tokenizer and not may_be_resized(shape.vocab, target.vocab):
        raise folder.error(
            "its vocabulary size is far from the target's, and it has no tokenizer.json to compare"
        )
    return draft


def lay_out(options: Options, target: Checkpoint, draft: Draft | None, tokenizer: str) -> Plan:
    """Place the models on ranks and size their caches."""
    dtype = options.dtype
    if dtype == "auto":
        stored = target.base_dtype or target.tensors[EMBEDDING].dtype
        dtype = "float32" if stored == "F32" else "bfloat16"
    kv_dtype = dtype if options.kv_cache_dtype == "auto" else options.kv_cache_dtype
    item_bytes = {"float8": 1, "bfloat16": 2, "float32": 4}[kv_dtype]

    options = with_default_expert_groups(options, target)
    target = grouped_target(options, target)
    check_slices("tp", options.tp, target)
    placement = Placement(range(options.tp), _place_draft(options, draft) if draft else range(0))
    if draft:
        draft = grouped_draft(options, draft, placement)
        check_slices("draft_tp", len(placement.draft), draft.checkpoint)
    in_flight = options.max_batch_tokens + MAX_CHAIN  # a prefill's last chunk may verify a guess
    if draft:
        in_flight = max(in_flight, 1 + MAX_TREE)
    groups = declare_groups(
        target.shape,
        placement.target,
        options.attention_dp,
        item_bytes,
        in_flight,
        draft=False,
        tokens_ahead=0,
    )
    # Enough for the last step's prefill chunks, and two rows for each decoding sequence.
    draft_budget = options.max_batch_tokens + 2 * options.max_batch
    if draft:
        attending = placement.attention_groups(options.attention_dp, draft=True)
        groups += _draft_groups(draft, placement.draft, attending, item_bytes, draft_budget)
    kv = size_pools(groups, options, target.shape.max_positions)
    return Plan(
        options=options,
        target=target,
        draft=draft,
        tokenizer_source=tokenizer,
        dtype=dtype,
        placement=placement,
        cache_groups=kv.groups,
        kv_pools=kv.pools,
        max_seq_len=kv.max_seq_len,
        draft_budget=draft_budget,
    )


def _place_draft(options: Options, draft: Draft) -> range:
    """The ranks that hold the drafter: the target's first ones, or others after them."""
    shape = draft.checkpoint.shape
    degree = registry.draft_ranks(options) or options.tp
    first = options.tp if options.draft_placement == "dedicated" else 0
    ranks = range(first, first + degree)
    attending = Placement(range(options.tp), ranks).attention_groups(options.attention_dp, True)
    _check_degree("draft_tp", degree, shape, attending)
    if shape.borrows_kv and ranks != range(options.tp):
        raise ConfigError(
            f"method {draft.method!r} reads the target's KV cache, so it runs on the target's "
            f"ranks only; use draft_placement colocated, and draft_tp {options.tp} or unset"
        )
    if shape.mamba:  # its state can be taken back within the last pass only
        raise ConfigError("a drafter with Mamba layers is not implemented")
    return ranks


def _draft_groups(
    draft: Draft, ranks: range, attention_groups: int, item_bytes: int, budget: int
) -> list[CacheGroup]:
    """The drafter's cache groups, if it catches up on at most `budget` rows a step."""
    groups = declare_groups(
        draft.checkpoint.shape,
        ranks,
        attention_groups,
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
    check_attention_groups(options, shape)
    _check_degree("tp", options.tp, shape, options.attention_dp)
    check_expert_groups(options, shape)
    if options.max_seq_len and options.max_seq_len > shape.position_limit:
        raise ConfigError(
            f"max_seq_len is {options.max_seq_len}, but the target supports "
            f"{shape.position_limit} positions"
        )


def _check_degree(option: str, degree: int, shape: ModelShape, attention_groups: int) -> None:
    """Refuse a TP degree that would leave a rank without a head."""
    if shape.mamba and degree > (groups := shape.mamba.groups):
        raise ConfigError(
            f"{option} is {degree}, but that model has {groups} groups of Mamba heads "
            f"and every rank needs one; set {option} to {groups} or less"
        )
    heads = min((layer.heads for layer in shape.layers), default=degree)
    if degree > (most := heads * attention_groups):
        ranks = "every rank" if attention_groups == 1 else "every rank of an attention group"
        raise ConfigError(
            f"{option} is {degree}, but that model has {heads} attention heads "
            f"and {ranks} needs one; set {option} to {most} or less"
        )
