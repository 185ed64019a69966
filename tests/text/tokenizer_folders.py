"""Small tokenizers, saved as transformers' releases and people's edits have left them."""

import json
from dataclasses import replace
from functools import cache

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing

from dist_specdec.config.request import make_request
from dist_specdec.text.prompts import PromptEncoder
from tests.builders import edit_json, plan, read_json
from tests.support import GEMMA

WORDS = [
    "the",
    " the",
    "Hello",
    " world",
    "  ",
    " ",
    "\n",
    "12",
    "345",
    "it's",
    "e\u0301",
    "é",
    "日",
]
BASE_TOKENS = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|end|>"]
NEW_TOKENS = ["<tool>", "<image>", "[PAD]", "<eot>", "world"]
ROLES = ["bos_token", "eos_token", "pad_token", "unk_token", "eot_token", "image_token"]
FLAGS = ["lstrip", "rstrip", "single_word", "normalized", "special"]
CLASSES = {
    "bytes": ["GPT2Tokenizer", "Qwen2Tokenizer", "GPTNeoXTokenizerFast", "LlamaTokenizerFast"],
    "pieces": ["LlamaTokenizer", "LlamaTokenizerFast", "GemmaTokenizer", "CodeLlamaTokenizer"],
}
MODEL_TYPES = {
    "bytes": ["llama", "llama", "qwen2", "qwen3", "mistral"],
    "pieces": ["llama", "llama", "gemma3_text", "mistral"],
}
TURNS = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }} {{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|end|> assistant{% endif %}"
)
OPENINGS = [
    "",
    "{{ bos_token }}",
    "\n{{ bos_token }}",
    "".join(f"{{{{ {role} }}}}|" for role in ROLES),
    "{{ additional_special_tokens }}{{ extra_special_tokens }}{{ add_bos_token }}",
    "{% if tools is not none %}Use tools. {% endif %}{% if documents is none %}No. {% endif %}",
    "{% set x = 1 %}\r\n  {% generation %}\n{% set x = 2 %}é{%+ endgeneration -%} {{ x }}",
    "{{ messages | tojson(indent=1) }}{{ tools | tojson }}{{ {'b': '<é', 'a': 1} | tojson(true) }}",
    "{% for n in range(4) %}{% if n == 1 %}{% continue %}{% elif n > 2 %}{% break %}{% endif %}"
    "{{ n }}{% endfor %}{{ strftime_now('%Y') | length }}{{ '{% generation %}' }}",
]


@cache
def _trained(kind):
    """Byte-level BPE, or SentencePiece's as Llama 2's file has it, with steps that no class has."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=kind == "pieces"))
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps)
        alphabet = []
    trainer = trainers.BpeTrainer(
        vocab_size=330, initial_alphabet=alphabet, special_tokens=BASE_TOKENS, show_progress=False
    )
    tokenizer.train_from_iterator([a + b for a in WORDS[:-1] for b in WORDS[:-1]], trainer)
    if kind == "bytes":
        steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    whole = json.loads(tokenizer.to_str())
    vocab = whole["model"]["vocab"]
    if kind == "pieces":
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    return json.dumps(whole)


def _write(file, value):
    file.write_text(json.dumps(value))


def _flags(rng):
    return {flag: rng.random() < 0.3 for flag in FLAGS}


def _roles(rng, as_object):
    """Some roles, each with a token as text, as an object, or null."""
    roles = {}
    for role in rng.sample(ROLES, rng.randint(0, 4)):
        text = rng.choice(BASE_TOKENS + NEW_TOKENS[:-1])
        roles[role] = rng.choice([text, text, {"content": text, **_flags(rng), **as_object}, None])
    return roles


def _save_tokenizer(rng, folder, kind):
    tokenizer = Tokenizer.from_str(_trained(kind))
    tokenizer.add_tokens(rng.sample(NEW_TOKENS, rng.randint(0, 2)))
    if layout := rng.choice([None, "<s> $A", "<s> $A", "<s> $A </s>", "<|end|> <s> $A"]):
        ids = [(token, tokenizer.token_to_id(token)) for token in BASE_TOKENS]
        tokenizer.post_processor = TemplateProcessing(single=layout, special_tokens=ids)
    if rng.random() < 0.2:  # left behind by training
        tokenizer.enable_truncation(4)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def _save_configs(rng, folder, kind, tokenizer):
    config = _roles(rng, {"__type": "AddedToken"})
    choices = {
        "tokenizer_class": [*CLASSES[kind], *CLASSES[kind], "PreTrainedTokenizerFast"],
        "add_bos_token": [True, False],
        "add_eos_token": [True, False],
        "add_prefix_space": [True, False],
        "legacy": [True, False],
        "split_special_tokens": [False, False, False, True],
        "additional_special_tokens": [[], ["<tool>"], ["<eot>", "<|end|>"]],
        "extra_special_tokens": [{}, {"image_token": "<image>"}, ["<image>"]],
    }
    config |= {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.7}
    size = tokenizer.get_vocab_size()
    unknown = [token for token in NEW_TOKENS if tokenizer.token_to_id(token) is None]
    new = dict(enumerate(rng.sample(unknown, rng.randint(0, 2)), size + rng.choice([0, 0, 5])))
    if rng.random() < 0.5:
        saved = read_json(folder / "tokenizer.json")["added_tokens"]
        listed = {entry.pop("id"): entry for entry in saved if rng.random() < 0.95}
        listed |= {number: {"content": text} for number, text in new.items()}
        config["added_tokens_decoder"] = {
            number: entry | (_flags(rng) if rng.random() < 0.3 else {})
            for number, entry in listed.items()
        }
    _write(folder / "tokenizer_config.json", config)
    if rng.random() < 0.5:
        _write(folder / "added_tokens.json", {text: number for number, text in new.items()})
    if rng.random() < 0.6:
        extra = rng.choice([{}, {"additional_special_tokens": ["<tool>", "[PAD]"]}])
        _write(folder / "special_tokens_map.json", _roles(rng, {}) | extra)


def _save_templates(rng, folder):
    def template():
        return rng.choice(OPENINGS) + TURNS + rng.choice(["", "\n"])

    named = [{"name": name, "template": template()} for name in ("tool_use", "default")]
    edit_json(folder / "tokenizer_config.json", {"chat_template": rng.choice([template(), named])})
    if rng.random() < 0.3:
        _write(folder / "chat_template.json", {"chat_template": template()})
    if rng.random() < 0.5:
        (folder / "chat_template.jinja").write_text(template())
        if rng.random() < 0.5:
            (folder / "additional_chat_templates").mkdir()
            (folder / "additional_chat_templates" / "tool_use.jinja").write_text(template())


def random_folder(rng, folder):
    """Tokenizer files that overlap and contradict each other."""
    folder.mkdir()
    kind = rng.choice(["bytes", "pieces"])
    _write(folder / "config.json", {"model_type": rng.choice(MODEL_TYPES[kind])})
    _save_configs(rng, folder, kind, _save_tokenizer(rng, folder, kind))
    _save_templates(rng, folder)
    return folder


def plain_folder(folder, kind="bytes", **config):
    """tokenizer.json with a tokenizer_config.json of `config`."""
    (folder / "tokenizer.json").write_text(_trained(kind))
    _write(folder / "tokenizer_config.json", config)
    return folder


@cache
def _roomy_plan():
    """The plan of a model that takes any id and prompt, and needs no BOS of its own."""
    planned = plan(GEMMA)
    shape = replace(planned.target.shape, vocab=1 << 20)
    target = replace(planned.target, shape=shape, required_bos=None, chat_template=None)
    return replace(planned, target=target, max_seq_len=1 << 20)


def plan_for_tokenizer(folder):
    return replace(_roomy_plan(), tokenizer_source=str(folder))


class Ours:
    """The engine's prompt ids for a tokenizer's folder."""

    def __init__(self, folder):
        self.encoder = PromptEncoder(plan_for_tokenizer(folder))

    def raw(self, text):
        return self.encoder.encode(make_request(text, {"raw": True}))

    def chat(self, messages, **variables):
        return self.encoder.encode(make_request(messages, {"chat_template_kwargs": variables}))


class Theirs:
    """transformers' prompt ids for the same."""

    def __init__(self, folder):
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def raw(self, text):
        return self.tokenizer(text)["input_ids"]

    def chat(self, messages, **variables):
        variables = {"add_generation_prompt": "continue_final_message" not in variables} | variables
        return self.tokenizer.apply_chat_template(messages, **variables)["input_ids"]
