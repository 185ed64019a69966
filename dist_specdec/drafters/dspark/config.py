"""Reading DSpark checkpoints, in the layouts of DeepSpec, SpecForge and speculators."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import NonNegativeInt

from dist_specdec.config.plan import Draft
from dist_specdec.config.tensors import (
    Manifest,
    TensorSpec,
    column_parallel,
    replicated,
    with_biases,
)
from dist_specdec.drafters.dflash.config import DFlashSettings, block_draft
from dist_specdec.drafters.dflash.dialects import (
    BlockConfig,
    BlockKeys,
    dialect_of,
    read_config,
    sets_any,
)
from dist_specdec.drafters.method import DraftSource, Method
from dist_specdec.drafters.relatives import refuse_other_class

MarkovType = Literal["vanilla", "gated", "rnn"]
_SPECULATORS_RANK = 256  # its default. The other trainers' is to have no Markov head


@dataclass(frozen=True)
class DSparkSettings(DFlashSettings):
    """A block drafter's settings, and the type of its Markov head if it has one."""

    markov_type: MarkovType | None


class _Keys(BlockKeys):
    sample_from_anchor: bool = True
    projector_type: Literal["dspark"] = "dspark"  # SpecForge's name for the method
    markov_rank: NonNegativeInt = 0
    markov_head_type: MarkovType = "vanilla"
    # These describe the confidence head, which is never run.
    enable_confidence_head: Any = None
    confidence_head_with_markov: Any = None
    confidence_head_alpha: Any = None
    confidence_head_bias: Any = None
    confidence_head_input: Any = None


def recognises(config: Mapping[str, Any], tensor_names: Collection[str]) -> bool:
    if "speculators_model_type" in config:
        return bool(config["speculators_model_type"] == "dspark")
    named = "DSpark" in str(config.get("architectures"))
    return named or sets_any(config, "markov_rank", "enable_confidence_head")


def read(source: DraftSource) -> Draft[DSparkSettings]:
    raw = source.folder.json("config.json")
    defaults = {"markov_rank": _SPECULATORS_RANK} if dialect_of(raw) == "speculators" else {}
    with source.folder.named_in_errors():
        refuse_other_class(raw, "dspark", "dflash")
        config = read_config(raw, _Keys, **defaults)
    keys = config.keys
    draft: Draft = block_draft(source, config, "dspark", _markov_tensors(config), _rename)
    if not keys.markov_rank:
        return replace(draft, settings=DSparkSettings(**vars(draft.settings), markov_type=None))

    # A borrowed head may have a fine-tune's new tokens too, for which the Markov head has no bias.
    ids = draft.settings.target_ids[: _head_rows(config)]
    block = replace(draft.settings, target_ids=ids)
    markov = f"{keys.markov_head_type}, of rank {keys.markov_rank}"
    return replace(
        draft,
        settings=DSparkSettings(**vars(block), markov_type=keys.markov_head_type),
        held_logits=draft.longest_chain * len(ids),
        wiring=draft.wiring | {"Markov head": markov},
    )


def _rename(stored: str) -> str | None:
    """Skip the confidence head: the engine estimates each draft's chance from the logits."""
    return None if stored.startswith("confidence_head.") else stored


def _head_rows(config: BlockConfig[_Keys]) -> int:
    """The tokens that it was trained to propose."""
    return config.keys.draft_vocab_size or config.shape.vocab


def _markov_tensors(config: BlockConfig[_Keys]) -> Manifest:
    """All but the last matrix is whole on every rank, so a step needs no collective of its own."""
    rank, hidden = config.keys.markov_rank, config.shape.hidden
    if not rank:
        return {}
    projections: dict[MarkovType, Manifest] = {
        "vanilla": {},
        "gated": {"markov_head.gate_proj.weight": replicated(rank, hidden + rank)},
        "rnn": {"markov_head.joint_proj.weight": replicated(3 * rank, 2 * rank + hidden)},
    }
    return with_biases(projections[config.keys.markov_head_type], lambda name: True) | {
        "markov_head.markov_w1.weight": TensorSpec((config.shape.vocab, rank), read_share=0),
        "markov_head.markov_w2.weight": column_parallel(_head_rows(config), rank),
    }


METHOD = Method(
    name="dspark",
    read=read,
    drafter="dist_specdec.drafters.dspark.drafter:make_dspark",
    recognises=recognises,
)
