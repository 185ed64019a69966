"""The torch and native samplers against transformers' logits processors, whole and over ranks."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chi2, chisquare, kstest

from dist_specdec.cache.layout import noise_stream
from dist_specdec.confidence import CHOICES
from dist_specdec.kernels.sampling import Columns
from dist_specdec.kernels.torch_sampling import gumbel_noise
from dist_specdec.kernels.tree import BANNED, IN_OUTPUT, IN_PROMPT, NO_MASK, NO_PARENT, SETTINGS
from dist_specdec.parallel.group import Group
from dist_specdec.protocol import NO_DRAFT
from dist_specdec.tools.gpu_check.kernels import sampling as checks
from dist_specdec.tools.gpu_check.kernels.trees import (
    make_tree,
    random_round,
    stream_that_favours,
    with_biases,
)
from tests.kernels.test_kernels import NATIVE, make
from tests.parallel.test_all_reduce import on_one_host

BACKENDS = [*NATIVE, "torch"]
NO_TALLIES = torch.zeros(0, 1, dtype=torch.int32)


@pytest.fixture(autouse=True)
def one_thread():
    """For rows this short, more threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def sample(kernels, logits, tree, tallies=NO_TALLIES):
    columns = Columns(torch.arange(logits.shape[1]), (logits.shape[1],), Group())
    return kernels.sampling.sample(logits.contiguous(), columns, tree, None, tallies)


def on_ranks(backends, logits, ids, call):
    """`call(kernels, its logits, columns)` on a thread for each backend. All must agree."""
    parts = logits.tensor_split(len(backends), 1)
    widths = tuple(part.shape[1] for part in parts)
    groups = on_one_host(len(backends)) if len(backends) > 1 else [Group()]

    def run(kernels, part, group):
        return call(kernels, part.contiguous(), Columns(ids, widths, group))

    with ThreadPoolExecutor(len(backends)) as pool:
        answers = list(pool.map(run, [make(backend) for backend in backends], parts, groups))
    assert answers == answers[:1] * len(backends)
    return answers[0]


def settings_of(tree, node):
    return dict(zip(SETTINGS.names, tree.settings[node].numpy().view(SETTINGS).item(), strict=True))


def processed(logits, tree, node, tallies):
    """transformers' scores. It lacks OpenAI's two penalties, which follow their definition."""
    settings, scores = settings_of(tree, node), logits[None].clone()
    tally = dict(enumerate(tallies[settings["slot"]].tolist())) if len(tallies) else {}
    prompt = [token for token, entry in tally.items() if entry & IN_PROMPT]
    output = [token for token, entry in tally.items() for _ in range(entry // IN_OUTPUT)]
    while tree.parents[node] != NO_PARENT:
        output += [int(tree.tokens[node])] if tree.tokens[node] >= 0 else []
        node = tree.parents[node]
    ids = torch.tensor([prompt + output], dtype=torch.int64)
    penalise = transformers.RepetitionPenaltyLogitsProcessor(settings["repetition_penalty"])
    scores = penalise(ids, scores)
    for token in set(output):
        scores[0, token] -= output.count(token) * settings["frequency_penalty"]
        scores[0, token] -= settings["presence_penalty"]
    barred = [token for token, entry in tally.items() if settings["bans"] and entry & BANNED]
    if settings["mask"] != NO_MASK:
        bits = np.unpackbits(tree.masks[settings["mask"]].numpy().view(np.uint8), bitorder="little")
        barred += np.flatnonzero(bits == 0).tolist()
    steps = [transformers.SuppressTokensLogitsProcessor(barred)]
    if settings["temperature"]:
        steps += [
            transformers.TemperatureLogitsWarper(settings["temperature"]),
            transformers.TopKLogitsWarper(settings["top_k"] or len(logits)),
            transformers.TopPLogitsWarper(settings["top_p"]),
            transformers.MinPLogitsWarper(settings["min_p"]),
        ]
    return transformers.LogitsProcessorList(steps)(ids, scores)[0]


def noise(stream, token):
    """The noise's definition, in Python's own arithmetic."""
    z = (stream + (token + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return -math.log(-math.log((((z ^ z >> 31) >> 12) + 0.5) / 2**52))


def noisy_scores(logits, tree, node, tallies):
    scores, settings = processed(logits, tree, node, tallies), settings_of(tree, node)
    if settings["temperature"]:
        scores += torch.tensor([noise(settings["stream"], id_) for id_ in range(len(scores))])
    return scores


def expected_token(logits, tree, node, tallies):
    return int(noisy_scores(logits, tree, node, tallies).argmax())


def chi_square(counts, chances):
    """The statistic and its degrees of freedom. An impossible token must never be drawn."""
    possible = chances > 0
    assert counts[~possible].sum() == 0
    expected = chances[possible].double() / chances.double().sum() * counts.sum()
    return chisquare(counts[possible], expected).statistic, int(possible.sum()) - 1


@pytest.mark.parametrize("truncates", [False, True], ids=["whole", "truncated"])
@pytest.mark.parametrize("drafter", [False, True], ids=["target", "drafter"])
def test_the_token_is_the_argmax_of_transformers_scores_plus_noise(drafter, truncates):
    """A drafter has some of the ids, and samples after some of the nodes."""
    rng, vocab, likely = random.Random(0), 83, [3, 40, 41, 82]
    torch.manual_seed(0)
    tree, tallies = random_round(rng, 60, vocab, likely, truncates)
    ids = torch.tensor([id_ for id_ in range(vocab) if not drafter or id_ % 7 != 5])
    nodes = torch.randperm(300)[:250].int() if drafter else None
    order = range(300) if nodes is None else nodes.tolist()
    logits = torch.full((len(order), vocab), -torch.inf)
    logits[:, ids] = 2 * torch.randn(len(order), len(ids))
    logits[:, likely] += 4
    expected = [expected_token(x, tree, n, tallies) for x, n in zip(logits, order, strict=True)]

    def call(kernels, own, columns):
        before = own.clone(), tallies.clone()
        chosen = kernels.sampling.sample(own, columns, tree, nodes, tallies)
        assert chosen.dtype == torch.int32 and all(map(torch.equal, before, (own, tallies)))
        return chosen.tolist()

    for backends in *([backend] for backend in BACKENDS), NATIVE, BACKENDS, [*BACKENDS, "torch"]:
        assert on_ranks(backends, logits[:, ids], ids, call) == expected


@pytest.mark.parametrize("truncates", [False, True], ids=["whole", "truncated"])
def test_a_bias_is_added_before_the_penalties_and_only_where_a_node_has_one(truncates):
    """As a drafter samples, with only some of the ids."""
    vocab, likely = 83, [3, 41, 82]
    torch.manual_seed(0)
    tree, tallies = random_round(random.Random(1), 12, vocab, likely, truncates)
    tree, biases = with_biases(tree, 12, vocab)
    ids = torch.tensor([id_ for id_ in range(vocab) if id_ % 7 != 5])
    logits = torch.full((60, vocab), -torch.inf)
    logits[:, ids] = 2 * torch.randn(60, len(ids))
    logits[:, likely] += 6
    expected = []
    for node, row in enumerate(logits):
        if slot := settings_of(tree, node)["slot"]:
            pairs = {(token,): bias for token, bias in enumerate(biases[slot].tolist())}
            add = transformers.SequenceBiasLogitsProcessor(pairs)
            row = add(torch.zeros(1, 1, dtype=torch.int64), row[None])[0]
        expected.append(expected_token(row, tree, node, tallies))

    def call(kernels, own, columns):
        before, arguments = own.clone(), (own, columns, tree, None, tallies, biases)
        chosen, choices = kernels.sampling.sample(*arguments), kernels.sampling.best(*arguments)
        assert torch.equal(own, before) and torch.equal(chosen, choices[:, 0])
        return chosen.tolist()

    for backends in *([backend] for backend in BACKENDS), BACKENDS:
        assert on_ranks(backends, logits[:, ids], ids, call) == expected


@pytest.mark.parametrize("truncates", [False, True], ids=["whole", "truncated"])
@pytest.mark.parametrize("vocab", [CHOICES - 2, 83])
def test_the_choices_are_the_best_of_transformers_scores_plus_noise(vocab, truncates):
    torch.manual_seed(0)
    tree, tallies = random_round(random.Random(0), 12, vocab, [1, 4], truncates)
    nodes, logits = torch.randperm(60)[:50].int(), 2 * torch.randn(50, vocab)
    scores = torch.full((50, vocab + CHOICES), -torch.inf)
    for row, node in enumerate(nodes.tolist()):
        temperature = settings_of(tree, node)["temperature"] or 1
        scores[row, :vocab] = noisy_scores(logits[row], tree, node, tallies) * temperature
    scores, ids = scores.topk(CHOICES)
    ids[scores == -torch.inf] = NO_DRAFT

    def call(kernels, own, columns):
        return kernels.sampling.best(own, columns, tree, nodes, tallies).tolist()

    answers = [
        on_ranks(backends, logits, torch.arange(vocab), call)
        for backends in (*([backend] for backend in BACKENDS), NATIVE, BACKENDS)
    ]
    assert answers == answers[:1] * len(answers)
    found_ids, bits = torch.tensor(answers[0], dtype=torch.int32).split(CHOICES, 1)
    assert found_ids.tolist() == ids.tolist()
    torch.testing.assert_close(bits.view(torch.float32), scores)


@pytest.mark.parametrize("temperature", [1, 0.1])
@pytest.mark.parametrize("backend", NATIVE)
def test_native_choices_are_torchs_where_few_tokens_are_likely(backend, temperature):
    checks.distant_runners_up(make(backend), 49153, temperature)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rows_token_is_the_same_whether_or_not_others_truncate(backend):
    tree, tallies = random_round(random.Random(0), 20, 300, [1, 2], truncates=False)
    logits = torch.randn(100, 300)

    def call(kernels, own, columns):
        trees = tree, tree._replace(truncates=True)
        return [kernels.sampling.sample(own, columns, t, None, tallies).tolist() for t in trees]

    apart, together = on_ranks([backend] * 3, logits, torch.arange(300), call)
    assert apart == together


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize(("vocab", "truncates"), [(262144, False), (262144, True), (49153, True)])
def test_native_tokens_are_torchs_at_a_real_vocabulary(backend, vocab, truncates):
    torch.set_num_threads(2)
    kernels = make(backend)
    torch.set_num_threads(1)
    checks.random_settings(kernels, 3, vocab, 1, truncates)
    checks.random_settings(kernels, 2, vocab, 1, truncates, runners_up=True)


@pytest.mark.parametrize("spread", checks.SPREADS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_rule_keeps_its_last_token_and_drops_the_next(backend, spread):
    vocab = 262144 if backend in NATIVE else 2000
    checks.thresholds(make(backend), spread, vocab, [1, 64, 1000, vocab * 3 // 4])


@pytest.mark.parametrize("backend", NATIVE)
def test_top_k_is_right_for_logits_in_either_order(backend):
    """Rising logits make every token pass the running threshold."""
    rising = torch.linspace(0, 1, 5000)
    for logits, last, dropped in (rising, 4700, 4699), (rising.flip(0), 299, 300):
        streams = map(stream_that_favours, (last, dropped))
        tree = make_tree([{"temperature": 1, "top_k": 300, "stream": s} for s in streams])
        chosen = sample(make(backend), logits.expand(2, -1), tree)
        assert chosen[0] == last and chosen[1] != dropped


@pytest.mark.parametrize("vocab", [7, 131])
@pytest.mark.parametrize("backend", BACKENDS)
def test_ties_infinities_and_nan_give_the_lowest_best_id(backend, vocab):
    checks.odd_logits(make(backend), vocab)


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 1}])
def test_ties_between_ranks_go_to_the_lowest_id(options):
    logits, tree = torch.tensor([[-1, -1, -1, -1, -0.0, 0, 0]]), make_tree([options])

    def call(kernels, own, columns):
        return kernels.sampling.sample(own, columns, tree, None, NO_TALLIES).tolist()

    assert on_ranks(BACKENDS, logits, torch.arange(7), call) == [4]


@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.5}])
def test_banning_every_token_still_gives_a_token(options):
    tree = make_tree([options | {"temperature": 1, "bans": 1}])
    ids, tallies = torch.arange(2, 9), torch.full((1, 9), BANNED, dtype=torch.int32)

    def call(kernels, own, columns):
        return kernels.sampling.sample(own, columns, tree, None, tallies).tolist()

    assert on_ranks(BACKENDS, torch.ones(1, 7), ids, call) == [2]


@pytest.mark.parametrize("backend", BACKENDS)
def test_accepting_tallies_the_path_that_the_target_chose(backend):
    """The first sequence's tree is 0 - 1 - 3, 0 - 2 - 4 - 6 and 2 - 5; its path is 0, 2, 5."""
    parents = [NO_PARENT, 0, 0, 1, 2, 2, 4, NO_PARENT, 7, 8, NO_PARENT, 10]
    tokens = [0, 1, 2, 3, 4, 5, 6, 0, -1, 3, 0, 1]
    chosen = [2, 3, 5, 7, 6, 2, 7, 1, 3, 4, 1, 2]
    nodes = [{"slot": 2, "presence_penalty": 1}] * 7 + [{"repetition_penalty": 2}] * 3
    nodes += [{"slot": 1}] * 2  # no penalty, so no tallies
    tallies = torch.full((3, 8), IN_PROMPT, dtype=torch.int32)
    tree = make_tree(nodes, tokens, parents)
    make(backend).sampling.accept(tree, torch.tensor(chosen, dtype=torch.int32), tallies)
    counts = torch.tensor([[0, 1, 0, 0, 0, 0, 0, 0], [0] * 8, [0, 0, 2, 0, 0, 1, 0, 0]])
    assert torch.equal(tallies, IN_PROMPT + IN_OUTPUT * counts)


@pytest.mark.parametrize("truncates", [False, True], ids=["whole", "truncated"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_recording_samples_and_accepts_whatever_its_buffers_then_hold(ranks, truncates):
    rng = random.Random(0)
    rounds = [random_round(rng, 6, 50, [1, 2], truncates) for _ in range(3)]

    def call(kernels, own, columns):
        def step(logits, tree, tallies):
            chosen = kernels.sampling.sample(logits, columns, tree, None, tallies)
            kernels.sampling.accept(tree, chosen, tallies)
            return chosen, tallies

        tree, tallies = rounds[0]
        held = [torch.zeros_like(x) for x in (own, tallies, *tree[:4])]
        held_tree = type(tree)(*held[2:], truncates)
        replay = kernels.recorder(columns.group)(lambda: step(held[0], held_tree, held[1]))
        answers = []
        for turn, (tree, tallies) in enumerate(rounds):
            logits = own.roll(turn, 0)
            for buffer, fresh in zip(held, (logits, tallies, *tree[:4]), strict=True):
                buffer.copy_(fresh)
            answers.append([x.tolist() for x in replay()])
            assert answers[-1] == [x.tolist() for x in step(logits, tree, tallies.clone())]
        return answers

    on_ranks(["native"] * ranks, torch.randn(30, 50), torch.arange(50), call)


def test_the_noise_follows_its_definition_and_is_gumbel():
    ids = torch.arange(20000)
    for stream in 0, 7, 2**64 - 12345:
        found = gumbel_noise(stream, ids)
        exact = torch.tensor([noise(stream, id_) for id_ in range(len(ids))])
        torch.testing.assert_close(found, exact, atol=1e-9, rtol=2e-7)
        assert kstest(found, "gumbel_r").pvalue > 0.01
    assert noise(stream_that_favours(5), 5) == pytest.approx(53 * math.log(2))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.1},
        {"temperature": 0.8, "repetition_penalty": 1.5, "frequency_penalty": 0.3},
    ],
)
def test_draws_over_consecutive_seeds_follow_transformers_distribution(options):
    logits, draws = torch.linspace(1.5, -1.5, 12).roll(5), 4000
    tallies = torch.zeros(1, 12, dtype=torch.int32)
    tallies[0, [5, 2, 6, 7]] = torch.tensor([IN_PROMPT, IN_PROMPT, 2 * IN_OUTPUT, IN_OUTPUT]).int()
    tree = make_tree([options | {"stream": noise_stream(seed, 5)} for seed in range(draws)])
    tokens = sample(make("native"), logits.expand(draws, -1), tree, tallies)
    chances = processed(logits, tree, 0, tallies).softmax(-1)
    assert chi2.sf(*chi_square(tokens.bincount(minlength=12), chances)) > 1e-3


def test_speculating_with_an_unlike_drafter_keeps_the_targets_distribution():
    """Both models are Markov chains over 8 tokens, so one long run tests every transition."""
    target, error = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))
    drafter, kernels, length = target + error, make("native"), 20_000
    options = {"temperature": 0.7, "top_p": 0.8}
    tree = make_tree([options | {"stream": noise_stream(1, p)} for p in range(length + 2)])
    # What each model samples at each position, after each token: `[8][positions]`.
    drafts, own = (
        [sample(kernels, logits.expand(length + 2, -1), tree).tolist() for logits in model]
        for model in (drafter, target)
    )
    tokens, accepted = [0], []
    while (position := len(tokens)) <= length:
        draft = drafts[tokens[-1]][position]
        tokens.append(own[tokens[-1]][position])
        accepted.append(draft == tokens[-1])
        if accepted[-1]:
            tokens.append(own[draft][position + 1])
    assert 0.1 < sum(accepted) / len(accepted) < 0.7
    pairs = torch.tensor(tokens[:-1]) * 8 + torch.tensor(tokens[1:])
    tests = [
        chi_square(counts, processed(logits, tree, 0, NO_TALLIES).softmax(-1))
        for counts, logits in zip(pairs.bincount(minlength=64).view(8, 8), target, strict=True)
        if counts.sum() > 100
    ]
    assert chi2.sf(*map(sum, zip(*tests, strict=True))) > 1e-3


@pytest.mark.parametrize("backend", NATIVE)
def test_row_copies_are_torchs(backend):
    checks.row_copies(make(backend), 1100)
