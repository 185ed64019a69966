"""The sampler against transformers' logits processors, whole and split over ranks."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers
from scipy.stats import chi2, chisquare

from dist_specdec.cache.sequence import SequenceState
from dist_specdec.config.sharding import share
from dist_specdec.driver.generation import count_accepted
from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.layers.sampler import SampledRow, Sampler, noise_stream
from dist_specdec.parallel.group import Group
from dist_specdec.protocol import Admission, Outcome, Sampling

KERNELS = TorchKernels(torch.device("cpu"), torch.float32, True)


@pytest.fixture(autouse=True)
def one_thread():
    """For rows this short, more threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def sampler_for(vocab, group=None):
    group = group or Group()
    ids, widths = torch.arange(vocab), [len(share(vocab, r, group.size)) for r in range(group.size)]
    vocabulary = SimpleNamespace(ids=ids, local_ids=ids.split(widths)[group.rank], widths=widths)
    return Sampler(SimpleNamespace(kernels=KERNELS, group=group), vocabulary, vocab)


def on_ranks(size, logits, call):
    """`call(sampler, its columns of logits)` on a thread per rank, all of which must agree."""
    barrier, parts, vocab = threading.Barrier(size, timeout=60), [None] * size, logits.shape[-1]

    def run(rank):
        def all_gather(x):
            parts[rank] = x
            barrier.wait()
            gathered = torch.stack(parts)
            barrier.wait()
            return gathered

        group = SimpleNamespace(rank=rank, size=size, all_gather=all_gather)
        answer = call(sampler_for(vocab, group), logits[..., share(vocab, rank, size)])
        return answer.tolist() if torch.is_tensor(answer) else answer

    with ThreadPoolExecutor(size) as pool:
        answers = list(pool.map(run, range(size)))
    assert answers == answers[:1] * size
    return answers[0]


def row(sampling, prompt=(0,), output=(), drafts=()):
    sequence = SequenceState(Admission(0, len(prompt), sampling))
    sequence.tokens += [*prompt, *output]
    return SampledRow(sequence, len(drafts), torch.tensor(drafts, dtype=torch.int32))


def processed(logits, sampling, prompt=(0,), output=()):
    """transformers' scores. It lacks OpenAI's two penalties, which follow their definition."""
    ids, scores = torch.tensor([[*prompt, *output]]), logits[None].clone()
    penalise = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
    scores = penalise(ids, scores)
    for token in set(output):
        scores[0, token] -= output.count(token) * sampling.frequency_penalty
        scores[0, token] -= sampling.presence_penalty
    steps = []
    if sampling.banned:
        steps += [transformers.MinLengthLogitsProcessor(sampling.banned_until, [*sampling.banned])]
    if sampling.temperature:
        steps += [
            transformers.TemperatureLogitsWarper(float(sampling.temperature)),
            transformers.TopKLogitsWarper(sampling.top_k or len(logits)),
            transformers.TopPLogitsWarper(sampling.top_p),
            transformers.MinPLogitsWarper(sampling.min_p),
        ]
    return transformers.LogitsProcessorList(steps)(ids, scores)[0]


def chi_square(counts, chances):
    """The statistic and its degrees of freedom. An impossible token must never be drawn."""
    possible = chances > 0
    assert counts[~possible].sum() == 0
    expected = chances[possible].double() / chances.double().sum() * counts.sum()
    return chisquare(counts[possible], expected).statistic, int(possible.sum()) - 1


def random_case(rng, vocab):
    sampling = Sampling(
        seed=rng.choice([-1, 2**64 - 2, rng.randrange(2**53)]),
        temperature=rng.choice([0, 0.3, 1, 1, 4]),
        top_k=rng.choice([0, 0, 1, 3, 12, vocab - 1, vocab + 5]),
        top_p=rng.choice([1, 1, 0.95, 0.6, 1e-6]),
        min_p=rng.choice([0, 0, 0.05, 0.4, 1]),
        repetition_penalty=rng.choice([1, 0.5, 1.8]),
        presence_penalty=rng.choice([0, -1, 1.5]),
        frequency_penalty=rng.choice([0, -0.5, 2]),
        banned=tuple(rng.sample(range(vocab), rng.choice([0, 9]))),
        banned_until=rng.randint(0, 30),
    )
    return sampling, *(rng.choices(range(vocab), k=rng.randint(n, 12)) for n in (1, 0, 0))


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_token_is_the_argmax_of_transformers_scores_plus_noise(ranks):
    rng, vocab = random.Random(ranks), 23
    cases = [random_case(rng, vocab) for _ in range(400)]
    logits = 2 * torch.randn(len(cases), vocab, generator=torch.Generator().manual_seed(ranks))
    expected = []
    for own, (sampling, prompt, output, drafts) in zip(logits, cases, strict=True):
        scores = processed(own, sampling, prompt, output + drafts)
        stream = noise_stream(sampling.seed, len(prompt + output + drafts))
        noise = KERNELS.gumbel([stream], torch.arange(vocab)) if sampling.temperature else 0
        expected.append(int((scores + noise).argmax()))
    assert on_ranks(ranks, logits, lambda s, x: s.sample(x, [row(*c) for c in cases])) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.1},
        {"temperature": 0.8, "repetition_penalty": 1.5, "frequency_penalty": 0.3},
    ],
)
def test_draws_over_consecutive_seeds_follow_transformers_distribution(options):
    logits, draws, history = torch.linspace(1.5, -1.5, 12).roll(5), 4000, ([5, 2], [6, 6, 7])
    rows = [row(Sampling(seed=seed, **options), *history) for seed in range(draws)]
    tokens = sampler_for(12).sample(logits.expand(draws, -1), rows)
    chances = processed(logits, Sampling(**options), *history).softmax(-1)
    assert chi2.sf(*chi_square(tokens.bincount(minlength=12), chances)) > 1e-3


def test_speculating_with_an_unlike_drafter_keeps_the_targets_distribution():
    """Both models are Markov chains over 8 tokens, so one long run tests every transition."""
    target, error = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))
    drafter = target + error
    sampling, sampler = Sampling(seed=1, temperature=0.7, top_p=0.8), sampler_for(8)
    sequence, accepted = row(sampling).sequence, []
    tokens = sequence.tokens
    while len(tokens) <= 20_000:
        drafts = sampler.sample(drafter[tokens[-1:]], [SampledRow(sequence)]).tolist()
        rows = [SampledRow(sequence), SampledRow(sequence, 1)]
        own = sampler.sample(target[tokens[-1:] + drafts], rows).tolist()
        accepted.append(count_accepted(Outcome(drafts, own)))
        tokens += own[: accepted[-1] + 1]
    assert 0.1 < sum(accepted) / len(accepted) < 0.7
    pairs = torch.tensor(tokens[:-1]) * 8 + torch.tensor(tokens[1:])
    tests = [
        chi_square(counts, processed(logits, sampling).softmax(-1))
        for counts, logits in zip(pairs.bincount(minlength=64).view(8, 8), target, strict=True)
        if counts.sum() > 100
    ]
    assert chi2.sf(*map(sum, zip(*tests, strict=True))) > 1e-3


@pytest.mark.parametrize("ranks", [1, 3])
def test_ties_go_to_the_lowest_id(ranks):
    logits = torch.tensor([-1, -1, -0.0, 0, -1, 0, 0]).expand(4, -1)
    options = [{}, {"presence_penalty": 1}, {"temperature": 1, "top_k": 1}]
    options += [{"temperature": 1, "top_p": 0.01}]

    def sample(sampler, own):
        return sampler.sample(own, [row(Sampling(**each)) for each in options])

    assert on_ranks(ranks, logits, sample) == [2] * 4


@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.5}])
def test_banning_every_token_still_gives_a_token(options):
    sampling = Sampling(temperature=1, banned=tuple(range(7)), banned_until=9, **options)
    assert on_ranks(2, torch.ones(1, 7), lambda s, x: s.sample(x, [row(sampling)]))[0] in range(7)


@pytest.mark.parametrize(("ranks", "count"), [(1, 0), (2, 3), (4, 99)])
def test_logprobs_are_those_of_the_whole_row(ranks, count):
    logits = torch.randn(23, generator=torch.Generator().manual_seed(0))
    found = on_ranks(ranks, logits, lambda sampler, own: sampler.logprobs(own, 17, count))
    expected = logits.log_softmax(-1)
    assert (found.token_id, found.logprob) == (17, expected[17].item())
    order = expected.argsort(descending=True)[:count].tolist()
    assert list(found.top.items()) == [(token, expected[token].item()) for token in order]
