"""Dividing a model's ranks into groups, for `expert_parallel`, `spare_experts` and `attention_dp`.

A family's manifest divides each tensor among all ranks. It is rewritten here, so that layers, the
memory plan and the check of quantized slices all follow from it as before.
"""

import re
from collections import Counter, defaultdict
from dataclasses import replace

from dist_specdec.config.options import Options
from dist_specdec.config.plan import Checkpoint, Draft, Plan
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.sharding import EXPERT_RANKS, Placement
from dist_specdec.config.tensors import Manifest
from dist_specdec.errors import ConfigError

_ROUTED = re.compile(r"(?P<layer>.+\.experts)\.(?P<expert>\d+)\.")  # see `routed_tensors`
_ATTENTION = ".self_attn."  # in the name of every tensor of `attention_tensors`
_EVEN_ENOUGH = 1.2  # the largest slice of an expert over the mean one, beyond which it is uneven

_Experts = dict[int, list[str]]  # the names of one layer's routed experts' tensors, by expert


def grouped_target(options: Options, target: Checkpoint) -> Checkpoint:
    """The target, with the manifest that these options give it."""
    target = replace(target, manifest=with_attention_groups(target.manifest, options.attention_dp))
    return _with_expert_groups(target, options.expert_parallel, options.spare_experts)


def grouped_draft(options: Options, draft: Draft, placement: Placement) -> Draft:
    """The drafter, which is divided as the target is if it has the same ranks."""
    if placement.draft != placement.target:
        return draft
    manifest = with_attention_groups(draft.checkpoint.manifest, options.attention_dp)
    checkpoint = replace(draft.checkpoint, manifest=manifest)
    checkpoint = _with_expert_groups(checkpoint, options.expert_parallel, spares=0)
    return replace(draft, checkpoint=checkpoint)


def check_expert_groups(options: Options, target: ModelShape) -> None:
    """Refuse groups that would have no expert, and spare slots that could hold none."""
    groups = options.expert_parallel
    if groups == 1:
        return
    counts = [experts.count for experts in target.experts if experts]
    if not counts:
        raise ConfigError(
            f"expert_parallel is {groups}, but the target ({target.architecture}) has no experts; "
            "leave it out, and tp divides every matrix"
        )
    if groups > (count := min(counts)):
        raise ConfigError(
            f"expert_parallel is {groups}, but the target has {count} experts a layer and every "
            f"group needs one; set expert_parallel to {count} or less"
        )
    if options.spare_experts > (most := count * (groups - 1)):
        raise ConfigError(
            f"spare_experts is {options.spare_experts}, but with {most} every group could hold all "
            f"{count} experts; set spare_experts to {most} or less"
        )


def check_attention_groups(options: Options, target: ModelShape) -> None:
    """Refuse `attention_dp` for a target that keeps more of a sequence than its attention's KV."""
    if options.attention_dp == 1 or not (target.mamba or target.encoder):
        return
    kept = "Mamba layers' states" if target.mamba else "encoder's outputs"
    raise ConfigError(
        f"attention_dp is {options.attention_dp}, but it divides only self-attention's KV, and not "
        f"the target's ({target.architecture}) {kept}; leave it out, or use replicas"
    )


def with_default_expert_groups(options: Options, target: Checkpoint) -> Options:
    """The options, with groups of experts if they name none and the ranks are too many for one."""
    if "expert_parallel" in options.model_fields_set or options.tp <= EXPERT_RANKS:
        return options
    groups = _fewest_even_groups(target, options.tp, least=1)
    return options.model_copy(update={"expert_parallel": groups or 1})


def uneven_experts(plan: Plan) -> str | None:
    """A sentence of advice, if the ranks' slices of the target's experts are far from equal."""
    tp, groups = plan.options.tp, plan.options.expert_parallel
    better = _fewest_even_groups(plan.target, tp, least=groups)
    if better in (None, groups):
        return None
    return (
        "The experts are too narrow for so many ranks: the fullest holds "
        f"{_largest_slice(plan.target, tp // groups):.2f} times its share of them. "
        f"Setting expert_parallel to {better} evens that out."
    )


def _fewest_even_groups(target: Checkpoint, tp: int, least: int) -> int | None:
    """The least `expert_parallel` from `least` up that gives the ranks nearly equal slices."""
    most = min([tp, *(experts.count for experts in target.shape.experts if experts)])
    for groups in range(least, most + 1):
        if tp % groups == 0 and _largest_slice(target, tp // groups) <= _EVEN_ENOUGH:
            return groups
    return None


def _largest_slice(target: Checkpoint, members: int) -> float:
    """The largest slice over the mean one, when so many ranks divide an expert."""
    routed = (name for name, _ in target.alike_tensors if _ROUTED.match(name))
    specs = {replace(target.manifest[name], groups=1, holder=None) for name in routed}
    return max((members * spec.held_share(0, members) for spec in specs), default=1.0)


def with_attention_groups(manifest: Manifest, groups: int) -> Manifest:
    """The manifest with all of its attention in each group, split by head among the members."""
    if groups == 1:
        return manifest
    return {
        name: replace(spec, groups=groups) if spec.split and _ATTENTION in name else spec
        for name, spec in manifest.items()
    }


def _with_expert_groups(checkpoint: Checkpoint, groups: int, spares: int) -> Checkpoint:
    """The checkpoint with each routed expert in its home group, and `spares` slots a layer.

    Experts are dealt out in turn. A router may choose from a few runs of neighbours, and this
    spreads each run over the groups.
    """
    if groups == 1:
        return checkpoint
    manifest = dict(checkpoint.manifest)
    for experts in _routed_experts(checkpoint):
        slots = _spare_slots(checkpoint, experts, groups, spares)
        for expert, names in experts.items():
            for name in names:
                manifest[name] = replace(
                    manifest[name], groups=groups, holder=expert % groups, spares=slots[expert]
                )
    return replace(checkpoint, manifest=manifest)


def _routed_experts(checkpoint: Checkpoint) -> list[_Experts]:
    """The routed experts of each layer that has any."""
    layers: defaultdict[str, _Experts] = defaultdict(dict)
    for name in checkpoint.manifest:
        if found := _ROUTED.match(name):
            layers[found["layer"]].setdefault(int(found["expert"]), []).append(name)
    return list(layers.values())


def _spare_slots(
    checkpoint: Checkpoint, experts: _Experts, groups: int, spares: int
) -> Counter[int]:
    """How many of a layer's spare slots lie beside each expert, and are made like it.

    A slot holds only experts that are stored alike, so it is made for the commonest kind. The
    groups with the fewest experts get theirs first.
    """
    kinds = {
        expert: tuple(checkpoint.tensors[name].storage for name in names)
        for expert, names in experts.items()
    }
    [(commonest, _)] = Counter(kinds.values()).most_common(1)
    patterns = {expert % groups: expert for expert, kind in kinds.items() if kind == commonest}
    turns = sorted(patterns, key=lambda group: (group - len(experts)) % groups)
    return Counter(patterns[turns[spare % len(turns)]] for spare in range(spares))
