"""The choice of a replica, by load and by shared prefix."""

import random
from collections import Counter

import pytest

from dist_specdec import Result
from dist_specdec.config.request import make_request
from dist_specdec.runtime.replicas import routing
from dist_specdec.runtime.replicas.routing import Router

MAX_BATCH = 8
SYSTEM = "You are a careful assistant who answers in plain words. " * 8


def words(seed):
    return " ".join(map(str, random.Random(seed).sample(range(1000), 20)))


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    pairs = [("system", SYSTEM), *zip(roles, turns, strict=False)]
    return [{"role": role, "content": content} for role, content in pairs]


FORMS = {
    "messages": chat,
    "text": lambda *turns: SYSTEM + "".join(turns),
    "token ids": lambda *turns: list((SYSTEM + "".join(turns)).encode()),
}


def choose(router, prompt, *loads):
    return router.choose(make_request(prompt, {}), dict(enumerate(loads)), MAX_BATCH)


def answered(prompt, answer):
    return Result("stop", text=answer, prompt_token_ids=prompt, token_ids=list(answer.encode()))


def converse(router, form, question, answer, *loads):
    prompt = FORMS[form](question)
    replica = choose(router, prompt, *loads)
    router.note_answer(make_request(prompt, {}), answered(prompt, answer), replica)
    return replica


@pytest.mark.parametrize("form", FORMS)
def test_chats_with_one_system_prompt_spread_out_and_their_next_turns_follow_them(form):
    router, loads, homes = Router(), [0, 0, 0], {}
    for number in range(12):
        homes[number] = converse(router, form, f"Why {number}?", words(number), *loads)
        loads[homes[number]] += 1
    assert loads == [4, 4, 4]
    for number, home in homes.items():
        busier = [5 if replica == home else 0 for replica in range(3)]
        second_turn = FORMS[form](f"Why {number}?", words(number), "Go on.")
        assert choose(router, second_turn, *busier) == home


@pytest.mark.parametrize("form", FORMS)
def test_a_long_chat_stays_though_each_turn_adds_little(form):
    router, turns = Router(), [words(0) * 200]
    for number in range(1, 20):
        prompt = FORMS[form](*turns)
        assert choose(router, prompt, int(number > 1), 0) == 0
        router.note_answer(make_request(prompt, {}), answered(prompt, words(number)), 0)
        turns += [words(number), "Go on."]


def test_a_turn_follows_its_question_if_the_answer_was_edited():
    router = Router()
    converse(router, "messages", words(1), "<think>So.</think>Yes", 0, 1)
    assert choose(router, chat(words(1), "Yes", "Go on."), 3, 0) == 0


def test_a_turn_leaves_a_replica_that_is_overfull_or_absent():
    router, second_turn = Router(), chat("Why?", words(1), "Go on.")
    assert converse(router, "messages", "Why?", words(1), 0, 1) == 0
    assert choose(router, second_turn, MAX_BATCH, 0) == 1
    assert router.choose(make_request(second_turn, {}), {2: 7}, MAX_BATCH) == 2


def test_a_few_shared_words_do_not_outweigh_load():
    router = Router()
    choose(router, words(0) + words(1) * 9, 0, 1)
    assert choose(router, words(0) + words(2) * 9, 1, 0) == 1


def test_a_popular_prefix_breaks_a_tie():
    router = Router()
    for number in range(3):
        choose(router, chat(words(number)), 1, 0)
    assert choose(router, chat(words(9)), 2, 2) == 1


def test_idle_replicas_take_turns():
    router = Router()
    chosen = Counter(choose(router, words(number), 0, 0, 0) for number in range(9))
    assert chosen == {0: 3, 1: 3, 2: 3}


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(routing, "_REMEMBERED", 50)
    router = Router()
    for number in range(20):
        choose(router, words(number) * 100, 0, 0)
    assert len(router._prefixes) == 50
