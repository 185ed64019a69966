"""What a rank on a GPU needs beside its weights and KV, so that no step runs out of memory.

Any request may ask for the longest chain, top-p and log-probabilities. So this is for a full batch
of those, beside a whole chunk of prefill, which may be scored. tests/rank/test_working_memory.py
holds it against a trace of every tensor.
"""

from dist_specdec.config.caches import SPARE_SLOTS, pages_for
from dist_specdec.config.plan import SAMPLED_AT_ONCE, TAP_ROWS, Plan
from dist_specdec.config.shapes import AttentionShape
from dist_specdec.config.sharding import INPUTS
from dist_specdec.config.summation import divide_sum

_WORD = 4  # bytes of an activation, a logit, a tally or a table's entry
_ATTENTION_SCRATCH = 512 << 20  # the most that attention's kernels take, or an indexer's
_SAMPLER_ROW_BYTES = 64 << 10  # a row's histograms and keys
_STATES_IN_A_LAYER = 6  # the residual, its norm and its update, and an all-reduce's buffers
_COPIES_OF_PARTS = 3  # in an all-reduce: as they are computed, sent and received
_FP64_WORDS = 2
# These are reasoned and not traced. The last two are outside torch's tensors.
_COPIES_OF_REDUCED_SUMS = 2  # the experts' sums, and what an all-reduce receives
_COPIES_IN_TRANSIT = 2  # of an expert: its matrices as they are exported, and end to end
_COPIES_FOR_TOP_TOKENS = 12  # of one row: its log-probabilities, and what makes their sort keys
_COPIES_FOR_PER_LAYER_INPUTS = 5  # while they are looked up, summed over ranks and projected
_CUDA_BYTES = 384 << 20  # kernels' code, graphs' nodes and cuBLAS's workspace
_NCCL_BYTES = 512 << 20  # the buffers that it opens at a collective's first use


def working_bytes(plan: Plan) -> int:
    """The bytes to leave free on each GPU."""
    return tensor_bytes(plan) + _CUDA_BYTES + _NCCL_BYTES * (len(plan.placement.world) > 1)


def tensor_bytes(plan: Plan) -> int:
    """The most that a rank's other tensors take. Variants keep their own, and run in turn."""
    variants = plan.variants
    largest = max(
        part(variant) for variant in variants for part in (_pass, _sampling, _scoring, _drafting)
    )
    # Graphs have a pool of their own, which other steps cannot use.
    passing = largest * (2 if plan.options.graphs else 1)
    return sum(map(_kept, variants)) + _expert_in_transit(plan) + passing


def _expert_in_transit(plan: Plan) -> int:
    """The bytes of a rank's slice of an expert on its way to a spare slot, if it is in fp32."""
    options, shape = plan.options, plan.target.shape
    if not options.spare_experts:
        return 0
    sizes = (3 * e.intermediate * (e.latent or shape.hidden) for e in filter(None, shape.experts))
    return _COPIES_IN_TRANSIT * _WORD * max(sizes) * options.expert_parallel // options.tp


def _kept(plan: Plan) -> int:
    """The bytes of what outlasts a pass."""
    slots, shape = plan.options.max_batch + SPARE_SLOTS, plan.target.shape
    tallies_and_biases = 2 * slots * shape.vocab
    tables = slots * len(plan.cache_groups) * pages_for(plan.max_seq_len)
    # The graphs' outputs. A drafter's taps also wait in a ring, or spill from it.
    outputs = _rows(plan) * (shape.hidden + _tap_width(plan)) if plan.options.graphs else 0
    taps = (slots * TAP_ROWS + plan.options.max_batch_tokens) * _tap_width(plan)
    for_logprobs = SAMPLED_AT_ONCE * shape.vocab // plan.options.tp
    for_logprobs += plan.most_nodes * shape.hidden
    return _WORD * (tallies_and_biases + tables + outputs + taps + for_logprobs)


def _pass(plan: Plan) -> int:
    """The bytes of the largest pass's temporaries: those of its largest block, and the states."""
    shape, rows, tp = plan.target.shape, _rows(plan), plan.options.tp
    attention = _ATTENTION_SCRATCH + rows * max(_attended(plan, layer) for layer in shape.layers)
    if plan.options.attention_dp > 1:  # a group's rows are copied in, and their sums out
        attention += _WORD * rows * 2 * shape.hidden
    widest = max(map(shape.intermediate_at, range(len(shape.layers))))
    mlp = _WORD * rows * 3 * widest // tp  # the gate, the up projection, their product
    parts = _WORD * rows * _COPIES_OF_PARTS * _most_parts(plan) * shape.hidden
    taps = _WORD * rows * _tap_width(plan)  # twice at the end, when they are joined
    per_layer = _WORD * rows * len(shape.layers) * shape.per_layer.width if shape.per_layer else 0
    experts = _routed_experts(plan)
    largest = max(attention, mlp, experts, parts, taps, _COPIES_FOR_PER_LAYER_INPUTS * per_layer)
    return largest + taps + per_layer + _WORD * rows * _STATES_IN_A_LAYER * shape.hidden


def _most_parts(plan: Plan) -> int:
    """The most parts that a rank sends to an all-reduce. At a power of two, that is one."""
    most = 1
    for name, _ in plan.target.alike_tensors:
        spec = plan.target.manifest[name]
        if plan.options.exact and spec.split and spec.split.axis == INPUTS:
            member, members = spec.place_in_group(0, plan.options.tp)
            if divided := divide_sum(spec.split, spec.shape[INPUTS], member, members):
                _, reduction = divided
                most = max(most, reduction.room)
    return most


def _routed_experts(plan: Plan) -> int:
    """The bytes of a layer's pairs and sums. There is room for all pairs, whoever computes them."""
    shape, options = plan.target.shape, plan.options
    slices = options.tp // options.expert_parallel  # of each expert
    sums = _FP64_WORDS * (1 if options.tp == 1 else _COPIES_OF_REDUCED_SUMS)
    words_a_row = [
        each.chosen * 3 * each.intermediate // slices + sums * (each.latent or shape.hidden)
        for each in filter(None, shape.experts)
    ]
    return _WORD * _rows(plan) * max(words_a_row, default=0)


def _attended(plan: Plan, layer: AttentionShape) -> int:
    """The bytes that a row takes in a layer's attention, beside the scratch."""
    tp, latent = plan.options.tp // plan.options.attention_dp, layer.latent
    if not latent:
        return _WORD * (layer.heads + 2 * layer.kv_heads) * layer.head_dim // tp
    operand = _WORD if plan.dtype == "float32" else _WORD // 2
    queries = _WORD * (latent.nope_dim + latent.rope_dim)
    absorbed_and_mixed = operand * (2 * latent.rank + latent.rope_dim)
    whole = latent.query_rank or 0  # the words that every rank has
    if indexer := latent.indexer:
        whole += indexer.heads * (indexer.head_dim + 1) + indexer.chosen
    return -(-layer.heads // tp) * (queries + absorbed_and_mixed) + _WORD * whole


def _sampling(plan: Plan) -> int:
    """The bytes that top-k or top-p take: logits, scores and lists, of the whole vocabulary."""
    rows = min(_sampled_rows(plan), SAMPLED_AT_ONCE)
    logits, tp = _WORD * rows * plan.target.shape.vocab, plan.options.tp
    local_copies = 2 * logits // tp if tp > 1 else 0  # before they are gathered
    return 3 * logits + local_copies + _outputs(plan) + _SAMPLER_ROW_BYTES * rows


def _scoring(plan: Plan) -> int:
    """The bytes that scoring prompts takes: a turn's logits, whatever the prompts' lengths."""
    row, tp = _WORD * plan.target.shape.vocab, plan.options.tp
    logits = row * min(plan.options.max_batch_tokens, SAMPLED_AT_ONCE)
    local_copies = 2 * logits // tp  # while they are capped, or padded to be gathered
    gathered = logits if tp > 1 else 0
    return local_copies + gathered + _outputs(plan) + _COPIES_FOR_TOP_TOKENS * row


def _outputs(plan: Plan) -> int:
    """The bytes of the states and the taps that a pass returns."""
    return _WORD * _rows(plan) * (plan.target.shape.hidden + _tap_width(plan))


def _drafting(plan: Plan) -> int:
    """The bytes that sampling takes beside the logits that a drafter holds for a whole block."""
    if not (plan.draft and plan.draft.held_logits):
        return 0
    held = _WORD * plan.options.max_batch * plan.draft.held_logits // len(plan.placement.draft)
    return held + max(held, _sampling(plan))  # they exist twice while they are capped


def _sampled_rows(plan: Plan) -> int:
    return plan.options.max_batch + plan.most_drafts * plan.speculates


def _rows(plan: Plan) -> int:
    """The most rows in a pass. An encoder reads a whole source in one."""
    source = plan.max_seq_len if plan.target.shape.encoder else 0
    drafts = _sampled_rows(plan) - plan.options.max_batch
    return max(plan.options.max_batch_tokens, source) + drafts


def _tap_width(plan: Plan) -> int:
    return len(plan.draft.taps) * plan.target.shape.hidden if plan.draft else 0
