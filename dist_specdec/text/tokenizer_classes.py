"""transformers' tokenizer classes, which decide how much of tokenizer.json counts.

`TokenizersBackend` runs the file as it stands. A model's own class keeps only the vocabulary and
the merges, and builds the steps around them anew. So the same file can give other ids.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from dist_specdec.checkpoint.folder import Folder

_SPACE = "\u2581"  # as SentencePiece writes it
_END_OF_TEXT = "<|endoftext|>"
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SMALLEST_TEKKEN = 100_000  # tokens; Mistral's earlier tokenizers have about 32,000

Config = Mapping[str, Any]  # tokenizer_config.json


@dataclass(frozen=True)
class TokenizerClass:
    """What one of transformers' classes makes of a folder's tokenizer files."""

    name: str
    # From the saved tokenizer to one with the class's own steps, and with no added tokens yet.
    rebuild: Callable[[Tokenizer, Config], Tokenizer] | None = None
    model: type = models.BPE
    byte_level: bool = False  # its vocabulary spells bytes, not SentencePiece's characters
    default_tokens: Mapping[str, str] = field(default_factory=dict)
    resets_special_tokens: bool = False  # they lose flags such as `lstrip`
    leading_tokens: tuple[str, ...] | None = None  # overrides what the file puts around a text


def _bare_bpe(saved: Tokenizer, **settings: Any) -> Tokenizer:
    """A tokenizer with the saved vocabulary and merges, and with BPE's defaults but `settings`."""
    defaults = {
        "dropout": None,
        "unk_token": None,
        "continuing_subword_prefix": None,
        "end_of_word_suffix": None,
        "fuse_unk": False,
        "byte_fallback": False,
        "ignore_merges": False,
    }
    tokenizer = Tokenizer(saved.model)
    for name, value in (defaults | settings).items():
        setattr(tokenizer.model, name, value)
    tokenizer.post_processor = saved.post_processor
    return tokenizer


def _gpt2(saved: Tokenizer, config: Config) -> Tokenizer:
    tokenizer = _bare_bpe(saved)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(config.get("add_prefix_space"))
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _gpt_neox(saved: Tokenizer, config: Config) -> Tokenizer:
    tokenizer = _gpt2(saved, config)
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _qwen2(saved: Tokenizer, config: Config) -> Tokenizer:
    tokenizer = _gpt_neox(saved, config)
    words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), behavior="isolated")
    to_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(config.get("add_prefix_space")), use_regex=False
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    return tokenizer


def _byte_fallback(saved: Tokenizer, strips_space: bool, unknown: str | None) -> Tokenizer:
    """SentencePiece's BPE, which spells an unknown character in byte tokens."""
    tokenizer = _bare_bpe(saved, fuse_unk=True, byte_fallback=True, unk_token=unknown)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if strips_space:
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _llama(saved: Tokenizer, config: Config) -> Tokenizer:
    """Text starts with a space; with `legacy`, so does the text after each special token."""
    adds_space = config.get("add_prefix_space") is not False
    tokenizer = _byte_fallback(saved, strips_space=adds_space, unknown=None)
    scheme = "always" if config.get("legacy") else "first"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
        _SPACE, prepend_scheme=scheme if adds_space else "never", split=False
    )
    return tokenizer


def _code_llama(saved: Tokenizer, config: Config) -> Tokenizer:
    tokenizer = _byte_fallback(saved, strips_space=True, unknown=_unknown_token(config))
    scheme = "never" if config.get("add_prefix_space") is False else "first"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    return tokenizer


def _gemma(saved: Tokenizer, config: Config) -> Tokenizer:
    tokenizer = _byte_fallback(saved, strips_space=False, unknown=_unknown_token(config))
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", behavior="merged_with_previous")
    return tokenizer


def _t5(saved: Tokenizer, config: Config) -> Tokenizer:
    tokenizer = Tokenizer(saved.model)
    tokenizer.normalizer = _character_map(saved)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(_SPACE)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.Metaspace(_SPACE)
    return tokenizer


def _nllb(saved: Tokenizer, config: Config) -> Tokenizer:
    tokenizer = _bare_bpe(saved, fuse_unk=True, unk_token=_unknown_token(config))
    if (characters := _character_map(saved)) is not None:
        single_spaces = normalizers.Replace(Regex(" {2,}"), " ")
        tokenizer.normalizer = normalizers.Sequence([characters, single_spaces])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE)
    tokenizer.decoder = decoders.Metaspace(_SPACE)
    return tokenizer


def _character_map(saved: Tokenizer) -> Any:
    """The saved normalizer that holds SentencePiece's table of characters, if there is one."""
    steps = saved.normalizer
    if not isinstance(steps, normalizers.Sequence):
        steps = [steps]
    return next((step for step in steps if isinstance(step, normalizers.Precompiled)), None)


def _unknown_token(config: Config) -> str:
    token = config.get("unk_token") or "<unk>"
    return str(token.get("content") if isinstance(token, dict) else token)


AS_SAVED = TokenizerClass("TokenizersBackend")

_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT)
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_INFILLING_TOKENS = {
    "prefix_token": f"{_SPACE}<PRE>",
    "middle_token": f"{_SPACE}<MID>",
    "suffix_token": f"{_SPACE}<SUF>",
    "eot_token": f"{_SPACE}<EOT>",
    "fill_token": "<FILL_ME>",
}
_REBUILDING = (
    TokenizerClass("GPT2Tokenizer", _gpt2, byte_level=True, default_tokens=_GPT2_TOKENS),
    TokenizerClass(
        "GPTNeoXTokenizer",
        _gpt_neox,
        byte_level=True,
        default_tokens=_GPT2_TOKENS | {"pad_token": "<|padding|>"},
        leading_tokens=(),
    ),
    TokenizerClass(
        "Qwen2Tokenizer",
        _qwen2,
        byte_level=True,
        default_tokens=dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
        resets_special_tokens=True,
    ),
    TokenizerClass("LlamaTokenizer", _llama, default_tokens=_LLAMA_TOKENS),
    TokenizerClass(
        "CodeLlamaTokenizer",
        _code_llama,
        default_tokens=_LLAMA_TOKENS | _INFILLING_TOKENS,
        leading_tokens=("bos_token",),
    ),
    TokenizerClass(
        "GemmaTokenizer",
        _gemma,
        default_tokens={
            f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")
        },
    ),
    TokenizerClass(
        "T5Tokenizer",
        _t5,
        model=models.Unigram,
        default_tokens={"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
    ),
    TokenizerClass(
        "NllbTokenizer",
        _nllb,
        default_tokens=_LLAMA_TOKENS
        | {"sep_token": "</s>", "pad_token": "<pad>", "cls_token": "<s>", "mask_token": "<mask>"},
    ),
)
# By name, without the "Fast" of older releases. M2M-100's own class has no tokenizer.json at all.
_AS_SAVED_NAMES = ("PreTrainedTokenizer", "PythonBackend", "BloomTokenizer", "M2M100Tokenizer")
_CLASSES = {each.name: each for each in (AS_SAVED, *_REBUILDING)}
_CLASSES |= dict.fromkeys(_AS_SAVED_NAMES, AS_SAVED)

# By `model_type`: the class if the folder names none, and the class whatever the folder names.
_DEFAULT_CLASS = {
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    "t5": "T5Tokenizer",
}
_FIXED_CLASS = {"qwen2": "Qwen2Tokenizer"} | dict.fromkeys(
    ("glm4_moe", "glm4_moe_lite", "kimi_k25", "ministral", "ministral3", "mistral", "mistral3"),
    AS_SAVED.name,
)


def named_class(folder: Folder) -> TokenizerClass:
    """The class that transformers' `AutoTokenizer` picks for the folder's configs."""
    config = folder.json("tokenizer_config.json", required=False)
    model_config = folder.json("config.json", required=False)
    model_type = str(model_config.get("model_type"))
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    name = declared or _DEFAULT_CLASS.get(model_type, AS_SAVED.name)
    has_own_code = "auto_map" in config
    if not (has_own_code and declared):
        name = _FIXED_CLASS.get(model_type, name)
    found = _CLASSES.get(str(name).removesuffix("Fast"))
    if found is None and not has_own_code:
        raise folder.error(
            f"tokenizer_class {name!r} is not supported; to use tokenizer.json as it stands, "
            f"set it to {AS_SAVED.name!r} in tokenizer_config.json, "
            "or in a copy that --tokenizer-path names"
        )
    return found or AS_SAVED


def fix_mistral_regex(folder: Folder, tokenizer: Tokenizer) -> None:
    """Split words as Mistral's Tekken does, in a Mistral that was saved before transformers 5."""
    config = folder.json("config.json", required=False)
    is_mistral = config.get("model_type") in ("ministral", "mistral", "mistral3")
    is_old = str(config.get("transformers_version") or "4.").startswith("4.")
    if is_mistral and is_old and tokenizer.get_vocab_size() > _SMALLEST_TEKKEN:
        if not isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Sequence):
            raise folder.error("fix_mistral_regex is set, but tokenizer.json has no such regex")
        tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(_TEKKEN_WORDS), behavior="isolated")
