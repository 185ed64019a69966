"""Planning `update_weights`: reading new checkpoints, and checking that they can replace the old.

Only values may differ. The ranks keep their placement and their pools' sizes, and the driver its
tokenizer and stop rules. The old checkpoints are never read here, since their files may be gone.
"""

from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.checkpoint.location import OLDER_TOKENIZER
from dist_specdec.config.plan import Checkpoint, Plan
from dist_specdec.config.tensors import StoredTensor
from dist_specdec.drafters.registry import METHODS
from dist_specdec.errors import CheckpointError, ConfigError
from dist_specdec.models.reading import read_shape
from dist_specdec.planning.grouping import grouped_draft, grouped_target
from dist_specdec.planning.memory import weight_bytes
from dist_specdec.planning.planner import (
    check_then_download,
    read_draft,
    read_target,
    with_tokenizer_in,
)
from dist_specdec.planning.sources import Sources
from dist_specdec.text.chat_template import ChatTemplate
from dist_specdec.text.prompts import PromptEncoder
from dist_specdec.text.tokenizer import LoadedTokenizer, has_tokenizer, load_tokenizer, tokenize

_REMEDY = "an update changes only the weights' values, so start another engine for this"
# The fields of a `Draft` that neither the scheduler nor the memory plan depends on.
_DRAFTERS_OWN = ("checkpoint", "settings", "suggested_chain", "wiring", "rewirings")
_PROBE = " A naïve  test:\n\n\tIt's 1234.5 ﬁne 中文!"  # for tokenizers' rules, beside their tokens
_PROBED_TOKENS = 2000


def plan_update(plan: Plan, encoder: PromptEncoder, target: str | None, draft: str | None) -> Plan:
    """The plan with a new target, drafter or both, or a `ConfigError` that says why not.

    `encoder` is the engine's. Each checkpoint is read as `make_plan` would, under the engine's
    options, but for the revisions, which belonged to the old ids.
    """
    _check_updatable(plan, draft)
    named = {"target": target, "draft": draft, "adapter": plan.adapter_source}
    options = plan.options.model_copy(update=named | {"revision": None, "draft_revision": None})
    sources = Sources(options, {})
    tokenizer_folder = None
    if target:
        sources.open_target(own_adapter_wins=True)
        with sources.target.named_in_errors():  # this says more than a list of missing tensors
            new_shape = read_shape(sources.target)
            _check_alike("architecture", new_shape.architecture, plan.target.shape.architecture)
        if not options.tokenizer_path:
            tokenizer_folder = _checked_tokenizer(sources.open_tokenizer(), encoder)
    if draft:
        sources.open_draft(draft)

    def read() -> Plan:
        new = plan
        if target:
            checkpoint = grouped_target(options, read_target(options, sources, encoder.loaded))
            with sources.target.named_in_errors():
                _check_target(checkpoint, plan.target)
            new = replace(plan, target=checkpoint, adapter_source=sources.adapter_source)
        if plan.draft and (draft or _lies_in_target(plan)):
            drafter = read_draft(options, sources, new.target, encoder.tokenizer)
            new = replace(new, draft=drafter and grouped_draft(options, drafter, plan.placement))
            with (sources.draft or sources.target).named_in_errors():
                _check_drafter(new, plan)
        elif plan.draft:  # what it borrows from the target follows the target
            new = replace(new, draft=plan.draft.substituting(plan.target.paired_with(new.target)))
        return new

    updated = check_then_download(sources, read)
    return with_tokenizer_in(tokenizer_folder, updated) if tokenizer_folder else updated


def _check_updatable(plan: Plan, draft: str | None) -> None:
    """Refuse an engine, or a drafter, that has no weights to replace."""
    if plan.options.load_format == "random" or plan.alternatives:
        raise ConfigError("an engine with random weights or several drafters cannot be updated")
    if draft is None:
        return
    if plan.draft is None:
        raise ConfigError("this engine has no drafter with weights; start one with a draft")
    if plan.options.external:
        raise ConfigError("a drafter of your own loads its weights itself, so it cannot be updated")
    if _lies_in_target(plan):
        raise ConfigError(
            f"method {plan.draft.method!r} takes no draft: its modules are updated with the target"
        )


def _lies_in_target(plan: Plan) -> bool:
    """Whether the drafter's weights are in the target's files, as MTP modules are."""
    if plan.draft is None or plan.options.external:
        return False
    return METHODS[plan.draft.method].recognises is None


def _check_target(new: Checkpoint, old: Checkpoint) -> None:
    _check_checkpoint(new, old)
    _check_alike("bos_token_id", new.required_bos, old.required_bos)
    if new.stop_ids != old.stop_ids:
        raise CheckpointError(
            f"it stops at tokens {sorted(new.stop_ids)}, and the engine at {sorted(old.stop_ids)}; "
            "give it the same eos_token_id in generation_config.json"
        )


def _check_drafter(new: Plan, old: Plan) -> None:
    assert new.draft and old.draft
    _check_fields(new.draft, old.draft, but=_DRAFTERS_OWN)
    _check_checkpoint(new.draft.checkpoint, old.draft.checkpoint)
    for rank in old.placement.draft:
        if weight_bytes(new, rank, draft=True) > weight_bytes(old, rank, draft=True):
            raise CheckpointError(
                f"it has an embedding of its own, where the engine's drafter shares the target's; "
                f"{_REMEDY}"
            )


def _check_checkpoint(new: Checkpoint, old: Checkpoint) -> None:
    """Refuse a model of another shape, or one whose tensors would take other room on a rank."""
    _check_fields(new.shape, old.shape)
    for name in old.tensors | new.tensors:
        _check_alike(f"tensor {name}", _form(new.tensors.get(name)), _form(old.tensors.get(name)))


def _form(tensor: StoredTensor | None) -> str:
    """A tensor's shape and quantization. A plain one takes the engine's dtype, whatever its own."""
    if tensor is None:
        return "absent"
    if not (how := tensor.quantization):
        return str(list(tensor.shape))
    return f"{list(tensor.shape)} as {tensor.dtype} in groups of {how.group}, {tensor.nbytes} bytes"


def _check_fields(new: Any, old: Any, but: Collection[str] = ()) -> None:
    """Refuse the first field in which two dataclasses differ."""
    for field in fields(old):
        if field.name not in but:
            _check_alike(field.name, getattr(new, field.name), getattr(old, field.name))


def _check_alike(what: str, new: Any, old: Any) -> None:
    """Refuse a difference, naming its innermost place in any tuples and dataclasses."""
    if new == old:
        return
    if isinstance(new, tuple) and isinstance(old, tuple):
        _check_alike(f"number of {what}", len(new), len(old))
        for index, pair in enumerate(zip(new, old, strict=True)):
            _check_alike(f"{what}[{index}]", *pair)
    if type(new) is type(old) and hasattr(old, "__dataclass_fields__"):
        for field in fields(old):
            _check_alike(f"{what}.{field.name}", getattr(new, field.name), getattr(old, field.name))
    raise CheckpointError(f"its {what} is {new!s:.80}, and the engine's is {old!s:.80}; {_REMEDY}")


def _checked_tokenizer(folder: Folder, encoder: PromptEncoder) -> Folder | None:
    """Refuse a tokenizer or a chat template that would make other ids of a prompt.

    Returns the folder if it has both, so that a server which attaches later can read them there.
    Trainers often save neither.
    """
    if not (has_tokenizer(folder) or all(map(folder.has, OLDER_TOKENIZER))):
        return None
    loaded = load_tokenizer(folder)
    if difference := _difference(loaded, encoder.loaded):
        raise folder.error(f"its tokenizer is not the engine's: {difference}; {_REMEDY}")
    template = ChatTemplate(folder, loaded.named_tokens, fallback=None)
    if template.is_built_in:
        return folder if encoder.template.is_built_in else None
    if template.texts != encoder.template.texts:
        raise folder.error(f"its chat template is not the engine's; {_REMEDY}")
    return folder


def _difference(new: LoadedTokenizer, old: LoadedTokenizer) -> str | None:
    """How two tokenizers differ, if they do. Saving one again changes its files, but not this."""
    new_ids, old_ids = new.tokenizer.get_vocab(), old.tokenizer.get_vocab()
    if new_ids != old_ids:
        token = min(new_ids.items() ^ old_ids.items())[0]
        return f"{token!r} has id {new_ids.get(token)} here and {old_ids.get(token)} there"
    for role in ("bos_token", "eos_token"):
        if (token_now := new.named_tokens.get(role)) != (before := old.named_tokens.get(role)):
            return f"{role} is {token_now!r} here and {before!r} there"
    if (new.leading_ids, new.trailing_ids) != (old.leading_ids, old.trailing_ids):
        return "it puts other tokens around a text"
    text = probe_text(old)
    if tokenize(new.tokenizer, text) != tokenize(old.tokenizer, text):
        return "it splits text differently"
    return None


def probe_text(loaded: LoadedTokenizer) -> str:
    """A text that shows a tokenizer's rules at work, on tokens from all over its vocabulary."""
    size = loaded.tokenizer.get_vocab_size()
    spread = range(0, size, max(1, size // _PROBED_TOKENS))
    return _PROBE + loaded.tokenizer.decode(list(spread), skip_special_tokens=False)
