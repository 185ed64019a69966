"""Small encoder-decoder checkpoints, and what transformers makes of them."""

import atexit
import shutil
import string
import tempfile
from functools import cache
from pathlib import Path

import torch

LANGUAGES = {"source_lang": "eng_Latn", "target_lang": "deu_Latn"}
CODES = ["eng_Latn", "deu_Latn", "fra_Latn", "zho_Hans", "zho_Hant"]
SOURCES = [
    "the cat sat",
    "a much longer source that fills several pages of the cache",
    "rain <pad> again",
    "the cat sat down",
]
_M2M = {
    "d_model": 48,
    "encoder_layers": 3,
    "decoder_layers": 2,
    "encoder_attention_heads": 3,  # which two ranks share unevenly
    "decoder_attention_heads": 3,
    "encoder_ffn_dim": 72,
    "decoder_ffn_dim": 101,
    "max_position_embeddings": 96,
}
_T5 = {
    "d_model": 40,
    "d_kv": 16,
    "d_ff": 72,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "num_heads": 3,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 20,
    "decoder_start_token_id": 1,
    "pad_token_id": 1,
    "eos_token_id": 2,
}
# Under these, an output is varied, and a slightly longer source changes only part of it.
_GAINS = {"fc2": 4, "encoder_attn.out": 3, "out_proj": 2, "q_proj": 2, ".wo.": 2, ".q.": 0.3}


def parameters(family):
    return LANGUAGES if family == "m2m_100" else {}


@cache
def tokenizer(family):
    from transformers import NllbTokenizer

    letters = string.ascii_lowercase
    names = ["<s>", "<pad>", "</s>", "<unk>", "▁", *letters, *(f"▁{each}" for each in letters)]
    return NllbTokenizer(
        vocab={name: number for number, name in enumerate(names)},
        merges=[("▁", each) for each in letters],
        extra_special_tokens=CODES if family == "m2m_100" else [],
        src_lang="eng_Latn" if family == "m2m_100" else "<s>",
    )


@cache
def model(family, noise=0.0):
    """`m2m_100`, `t5` or `t5-gated`. With `noise` it is a draft, which agrees some of the time."""
    import transformers

    vocab = len(tokenizer(family))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        if family == "m2m_100":
            config = transformers.M2M100Config(vocab_size=vocab, **_M2M)
            made = transformers.M2M100ForConditionalGeneration(config)
        else:
            gated = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
            config = transformers.T5Config(
                vocab_size=vocab, **_T5, **gated if "-" in family else {}
            )
            made = transformers.T5ForConditionalGeneration(config)
            if "-" in family:
                made.lm_head.weight = torch.nn.Parameter(made.lm_head.weight.clone())
        for name, weight in made.named_parameters():
            if weight.ndim == 1:
                weight.normal_(1 if name.endswith("weight") else 0, 0.1)
            elif "shared" in name:
                weight.normal_(0, 0.4 if family == "m2m_100" else 1)
            else:
                gain = next((gain for part, gain in _GAINS.items() if part in name), 1)
                weight.normal_(0, gain * weight.shape[1] ** -0.5)
                weight -= weight.mean(1, keepdim=True)  # or ReLU's mean would favour one token
            if name.endswith(("decoder.layer_norm.weight", "decoder.final_layer_norm.weight")):
                weight *= -1  # or a tied head would repeat its input for ever
            weight *= 1 + noise * torch.randn_like(weight)
    return made.eval().requires_grad_(False)


@cache
def folder(family, noise=0.0, pickled=0):
    path = Path(tempfile.mkdtemp(prefix="seq2seq-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    made = model(family, noise)
    made.save_pretrained(path)
    tokenizer(family).save_pretrained(path)
    if pickled:  # as NLLB's is, with every tied copy of the embedding
        (path / "model.safetensors").unlink()
        items = list(made.state_dict().items())
        for n in range(pickled):  # the number of files
            name = f"-{n + 1:05}-of-{pickled:05}" * (pickled > 1)
            torch.save(dict(items[n::pickled]), path / f"pytorch_model{name}.bin")
    return path


def inputs(family, text):
    """The source's ids, and the decoder's first ones."""
    own = tokenizer(family)
    if family == "m2m_100":
        return own(text).input_ids, [2, own.convert_tokens_to_ids(LANGUAGES["target_lang"])]
    return [*own(text, add_special_tokens=False).input_ids, 2], [1]


def generated(oracle, source, start, count, **settings):
    """transformers' greedy tokens, and the log-probabilities `[tokens, vocab]` behind them."""
    ids = torch.tensor([source])
    output = oracle.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        decoder_input_ids=torch.tensor([start]),
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **settings,
    )
    return output.sequences[0, len(start) :].tolist(), torch.cat(output.logits).log_softmax(-1)
