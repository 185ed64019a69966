"""A request's settings and tokens, by way of a round's tables, against transformers' sampling."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers

from dist_specdec.cache.layout import Layout, noise_stream
from dist_specdec.cache.slots import SlotState
from dist_specdec.config.sharding import share
from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.kernels.torch_sampling import gumbel_noise
from dist_specdec.layers.sampler import Sampler
from dist_specdec.parallel.group import Group
from dist_specdec.protocol import Admission, Sampling, Step, Work

CPU = torch.device("cpu")
KERNELS = TorchKernels(CPU, torch.float32, True)


def sampler_for(vocab, group, state=None):
    ids, widths = torch.arange(vocab), [len(share(vocab, r, group.size)) for r in range(group.size)]
    vocabulary = SimpleNamespace(ids=ids, widths=widths)
    return Sampler(SimpleNamespace(kernels=KERNELS, group=group), vocabulary, state)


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


def processed(logits, sampling, prompt=(0,), output=()):
    """transformers' scores. It lacks OpenAI's two penalties, which follow their definition."""
    ids, scores = torch.tensor([[*prompt, *output]]), logits[None].clone()
    for token, bias in sampling.logit_bias:
        scores[0, token] += bias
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
        logit_bias=tuple(
            (token, rng.uniform(-4, 4)) for token in rng.sample(range(vocab), rng.choice([0, 9]))
        ),
        banned=tuple(rng.sample(range(vocab), rng.choice([0, 9]))),
        banned_until=rng.randint(0, 30),
    )
    return sampling, *(rng.choices(range(vocab), k=rng.randint(n, 12)) for n in (1, 0, 0))


def test_the_token_is_the_argmax_of_transformers_scores_plus_noise():
    rng, vocab = random.Random(0), 23
    cases = [random_case(rng, vocab) for _ in range(400)]
    logits = 2 * torch.randn(len(cases), vocab, generator=torch.Generator().manual_seed(0))
    step, expected = Step(), []
    for slot, (sampling, prompt, output, drafts) in enumerate(cases):
        length = len(prompt + output)
        step.admissions.append(Admission(slot, len(prompt), sampling))
        step.work.append(Work(slot, prompt + output, length - 1, length, True, given=drafts))
        scores = processed(logits[slot], sampling, prompt, output + drafts)
        stream = noise_stream(sampling.seed, length + len(drafts))
        noise = gumbel_noise(stream, torch.arange(vocab)) if sampling.temperature else 0
        expected.append(int((scores + noise).argmax()))

    state = SlotState(len(cases), vocab, CPU)
    state.tallies.fill_(77)  # as if from each slot's last holder
    state.biases.normal_(0, 77)
    state.update(step)
    layout = Layout(step, state)
    last_nodes = layout.table([nodes[-1] for nodes in layout.nodes.values()], 1)
    sampler = sampler_for(vocab, Group(), state)
    assert sampler.sample(logits, layout.tree(), last_nodes).tolist() == expected


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("counts", [[0, 0, 0], [3, 0, 99]])
def test_logprobs_are_those_of_the_whole_row(ranks, counts):
    logits, tokens = torch.randn(3, 23, generator=torch.Generator().manual_seed(0)), [17, 0, 22]
    found = on_ranks(
        ranks, logits, lambda sampler, own: sampler.logprobs(own.contiguous(), tokens, counts)
    )
    for entry, row, token, count in zip(found, logits, tokens, counts, strict=True):
        expected = row.log_softmax(-1)
        assert (entry.token_id, entry.logprob) == (token, expected[token].item())
        order = expected.argsort(descending=True)[:count].tolist()
        assert list(entry.top.items()) == [(id_, expected[id_].item()) for id_ in order]
