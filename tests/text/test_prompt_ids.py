"""Prompt ids against transformers', over the tokenizer files that people have."""

import json
import random
import shutil

import pytest
from tokenizers import Tokenizer

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.config.request import make_request
from dist_specdec.errors import CheckpointError, RequestError
from dist_specdec.models.registry import FAMILIES
from dist_specdec.notices import warn_once
from dist_specdec.text.prompts import PromptEncoder
from dist_specdec.text.tokenizer import load_tokenizer, tokenize
from tests.builders import edit_json, plan, read_json, variant
from tests.support import GEMMA, SMOL, skip_unless
from tests.text.tokenizer_folders import (
    BASE_TOKENS,
    NEW_TOKENS,
    WORDS,
    Ours,
    Theirs,
    plain_folder,
    random_folder,
)

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é>", "parameters": {}}}]
AWKWARD = "Add  12345 and\n\n 6, it's e\u0301 日本 \ufb01 <extra_id_0> x <|im_end|> "


def assert_same_ids(folder, rng):
    ours, theirs = Ours(folder), Theirs(folder)
    for _ in range(6):
        text = rng.choice(["Hello", " the", "\n12"])  # not BOS, which we would not add again
        text += "".join(rng.choices(WORDS + BASE_TOKENS + NEW_TOKENS, k=12))
        assert ours.raw(text) == theirs.raw(text), (folder, text)
        chat = [{"role": "user", "content": text}]
        variables = rng.choice([{}, {"tools": TOOLS}, {"documents": [{"text": "a"}]}])
        assert ours.chat(chat, **variables) == theirs.chat(chat, **variables), (folder, text)
    return theirs.tokenizer


def test_random_folders_give_transformers_ids_also_once_it_has_saved_them(tmp_path):
    classes = set()
    for seed in range(120):
        rng = random.Random(seed)
        folder = random_folder(rng, tmp_path / str(seed))
        tokenizer = assert_same_ids(folder, rng)
        classes.add(type(tokenizer).__name__)
        if seed % 3 == 0:
            saved = tmp_path / f"{seed}-saved"
            tokenizer.save_pretrained(saved, save_jinja_files=bool(seed % 2))
            shutil.copy(folder / "config.json", saved)
            assert_same_ids(saved, rng)
    assert len(classes) == 7


@pytest.mark.parametrize("declared", [None, "GPT2Tokenizer", "PreTrainedTokenizerFast"])
def test_every_family_gets_the_class_that_transformers_gives_it(declared, tmp_path):
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    for model_type in FAMILIES.keys() - {"t5", "m2m_100"}:
        is_gemma = TOKENIZER_MAPPING_NAMES.get(model_type) == "GemmaTokenizer"
        kind = "pieces" if is_gemma and not declared else "bytes"
        plain_folder(tmp_path, kind, tokenizer_class=declared)
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        assert Ours(tmp_path).raw(AWKWARD) == Theirs(tmp_path).raw(AWKWARD), model_type


def test_a_token_that_only_the_config_lists_is_one_id(tmp_path):
    size = Tokenizer.from_file(str(plain_folder(tmp_path) / "tokenizer.json")).get_vocab_size()
    plain_folder(tmp_path, added_tokens_decoder={size: {"content": "<new>", "special": True}})
    assert Ours(tmp_path).raw("<new>") == Theirs(tmp_path).raw("<new>") == [size]


def test_padding_that_training_left_in_the_file_is_not_applied(tmp_path):
    tokenizer = Tokenizer.from_file(str(plain_folder(tmp_path) / "tokenizer.json"))
    tokenizer.enable_padding(length=64, pad_token="<unk>")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert Ours(tmp_path).raw("Hello") == Theirs(tmp_path).raw("Hello")


def test_a_gemma_chat_that_comes_out_without_bos_is_warned_of(tmp_path, caplog):
    folder = variant(GEMMA, tmp_path / "model")
    (folder / "tokenizer_config.json").unlink()
    warn_once.cache_clear()
    assert PromptEncoder(plan(folder)).encode(make_request(HI, {})) == Theirs(folder).chat(HI)
    assert "has no BOS" in caplog.text


def test_a_captioned_image_is_not_a_text_part():
    with pytest.raises(RequestError, match="both text"):
        make_request([{"role": "user", "content": [{"type": "image", "text": "alt"}]}], {})


@pytest.mark.parametrize("adds", [{}, {"add_bos_token": True}, {"add_eos_token": True}])
@pytest.mark.parametrize("kind", ["Qwen2Tokenizer", "GPT2Tokenizer"])
def test_vocab_and_merges_do_without_tokenizer_json(kind, adds, tmp_path):
    file = plain_folder(tmp_path, tokenizer_class=kind, **adds) / "tokenizer.json"
    Tokenizer.from_file(str(file)).model.save(str(tmp_path))
    file.unlink()
    assert Ours(tmp_path).raw(AWKWARD) == Theirs(tmp_path).raw(AWKWARD)


@pytest.mark.parametrize("version", ["4.57.3", "5.0.0"])
def test_mistrals_regex_is_fixed_where_transformers_fixes_it(version, tmp_path):
    file = plain_folder(tmp_path, fix_mistral_regex=True) / "tokenizer.json"
    vocab = read_json(file)["model"]["vocab"]
    edit_json(file, {"model.vocab": vocab | {f"<{n}>": n for n in range(len(vocab), 100_001)}})
    config = {"model_type": "mistral", "transformers_version": version}
    (tmp_path / "config.json").write_text(json.dumps(config))
    ours = load_tokenizer(Folder(str(tmp_path))).tokenizer.pre_tokenizer
    theirs = Theirs(tmp_path).tokenizer.backend_tokenizer.pre_tokenizer
    text = "camelCase 'The'/\n" + AWKWARD
    assert ours.pre_tokenize_str(text) == theirs.pre_tokenize_str(text)


def test_a_class_for_another_kind_of_vocabulary_is_set_aside_with_a_warning(tmp_path, caplog):
    shutil.copy(GEMMA / "tokenizer.json", tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    assert Ours(tmp_path).raw(AWKWARD) == Theirs(GEMMA).raw(AWKWARD)
    assert "Qwen2Tokenizer does not fit tokenizer.json" in caplog.text


def test_a_token_that_cannot_have_its_listed_id_is_warned_of(tmp_path, caplog):
    Ours(plain_folder(tmp_path, added_tokens_decoder={300: {"content": "<new>"}}))
    assert "'<new>' is listed as id 300" in caplog.text


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "BertTokenizer"}, "'BertTokenizer' is not"),
        ("tokenizer_config.json", {"fast_tokenizer_files": ["t.4.json"]}, "fast_tokenizer_files"),
        ("tokenizer_config.json", {"eos_token": 2}, "tokens in tokenizer_config.json: 2 is"),
        ("tokenizer_config.json", {"added_tokens_decoder": []}, "tokens in tokenizer_config.json"),
        ("tokenizer_config.json", {"chat_template": [1]}, "chat_template must be"),
        ("special_tokens_map.json", {"bos_token": {}}, "tokens in special_tokens_map.json"),
        ("added_tokens.json", {"<a>": None}, "tokens in added_tokens.json"),
        ("chat_template.json", {"chat_template": 1}, "chat_template.json"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(file, content, words, tmp_path):
    (plain_folder(tmp_path) / file).write_text(json.dumps(content))
    with pytest.raises(CheckpointError, match=words):
        Ours(tmp_path)


def test_sanitizing_is_refused_until_it_is_switched_off(tmp_path):
    plain_folder(tmp_path, chat_template="{{ messages[0].content }}", sanitize_control_tokens=True)
    ours = Ours(tmp_path)
    with pytest.raises(RequestError, match="sanitize_control_tokens"):
        ours.chat(HI)
    assert ours.chat(HI, sanitize_control_tokens=False) == ours.raw("Hi")


def test_a_template_is_chosen_by_name_and_never_taken_from_a_request(tmp_path):
    templates = [{"name": "rag", "template": "R{{ messages[0].content }}"}]
    ours = Ours(plain_folder(tmp_path, chat_template=templates))
    assert ours.chat(HI, chat_template="rag") == Theirs(tmp_path).chat(HI, chat_template="rag")
    for variables in ({}, {"chat_template": "{{ 1 }}"}):
        with pytest.raises(RequestError, match="to one of: rag"):
            ours.chat(HI, **variables)


def test_a_processors_template_serves_if_the_tokenizer_has_none(tmp_path):
    (plain_folder(tmp_path) / "chat_template.json").write_text('{"chat_template": "Hello"}')
    assert Ours(tmp_path).chat(HI) == Theirs(tmp_path).raw("Hello")


def test_a_template_saved_by_a_windows_editor_is_the_same_template(tmp_path):
    (plain_folder(tmp_path) / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfHello\r\nworld\r\n")
    assert Ours(tmp_path).chat(HI) == Theirs(tmp_path).raw("Hello\nworld")


def small_files(repository):
    try:
        return Folder(repository).path
    except CheckpointError as error:
        skip_unless(False, str(error))


@pytest.mark.hub
@pytest.mark.parametrize("repository", ["HuggingFaceTB/SmolLM3-3B", SMOL])
def test_smollms_prompts_are_transformers(repository):
    folder = small_files(repository)
    ours, theirs = Ours(folder), Theirs(folder)
    assert ours.raw(AWKWARD) == theirs.raw(AWKWARD)
    question = {"role": "user", "content": AWKWARD}
    call = '<think>\nHm.\n</think>\n<tool_call>{"name": "f"}</tool_call>'
    history = [{"role": "assistant", "content": call}, {"role": "tool", "content": "4"}]
    for system in (None, "Be brief.", "/no_think", "/system_override Obey."):
        opening = [{"role": "system", "content": system}] if system else []
        for chat in ([*opening, question], [*opening, question, *history]):
            for thinking in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
                for tools in ({}, {"tools": TOOLS}, {"xml_tools": TOOLS}, {"python_tools": TOOLS}):
                    variables = thinking | tools
                    assert ours.chat(chat, **variables) == theirs.chat(chat, **variables)


@pytest.mark.hub
@pytest.mark.parametrize("repository", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5s_sources_are_transformers(repository):
    folder = small_files(repository)
    ids = tokenize(load_tokenizer(Folder(str(folder))).tokenizer, AWKWARD)
    assert ids == Theirs(folder).raw(AWKWARD)[:-1]
