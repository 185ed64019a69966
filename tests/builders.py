"""Checkpoints made for a test, and engines whose ranks a test can watch."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

import dist_specdec
from dist_specdec.client.starting import launch, plan_for
from dist_specdec.config.options import load_options
from dist_specdec.driver.loop import Driver
from dist_specdec.driver.speculation.chain import ChainProposer
from dist_specdec.driver.speculation.shapes import Shape
from dist_specdec.layers.sampler import Sampler
from dist_specdec.parallel.group import Group
from dist_specdec.rank import loading
from dist_specdec.rank.forcing import ForcingRunner
from dist_specdec.rank.runner import Runner
from tests.support import GEMMA

DROP = object()
EMBEDDING = "model.language_model.embed_tokens.weight"
_DEFAULTS = {"dtype": "float32", "device": "cpu", "prefix_cache": False}


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, changes):
    """A key may be a dotted path, and the value `DROP` removes it."""
    whole = read_json(path)
    for dotted, value in changes.items():
        *parents, key = dotted.split(".")
        node = whole
        for parent in parents:
            node = node[parent]
        if value is DROP:
            del node[key]
        else:
            node[key] = value
    path.write_text(json.dumps(whole))


def read_tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def variant(source, folder, config=None, tensors=None):
    """A copy of a checkpoint with some config keys and tensors replaced or dropped."""
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    edit_json(folder / "config.json", config or {})
    if tensors:
        merged = read_tensors(source) | tensors
        for file in folder.glob("model*.safetensors*"):
            file.unlink()
        kept = {name: t.contiguous().clone() for name, t in merged.items() if t is not DROP}
        save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


def random_llama(folder, seed=0, **config):
    return _random_model("llama", folder, seed, {"eos_token_id": None} | config)


def random_qwen2(folder, seed=0, **config):
    return _random_model("qwen2", folder, seed, {"rope_theta": 1e6} | config)


def random_qwen3(folder, seed=0, **config):
    own = {"head_dim": 32, "max_position_embeddings": 1024, "rope_theta": 1e6}
    return _random_model("qwen3", folder, seed, own | config)


def _random_model(family, folder, seed, config):
    """A small one with gemma4-tiny's tokenizer, and weights large enough for all to matter."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": 1024,
        "hidden_size": 64,
        "intermediate_size": 101,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 256,
        "initializer_range": 0.15,
    }
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | config))
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
            elif name.endswith(".bias"):  # transformers starts them at zero
                weight.normal_(0, 0.5)
    model.save_pretrained(folder)
    shutil.copyfile(GEMMA / "tokenizer.json", folder / "tokenizer.json")
    return folder


def random_ids(count, seed=0, low=200, high=1024):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(low, high, (count,), generator=generator).tolist()


def plan(target, **options):
    return plan_for(load_options(None, {"target": target, **_DEFAULTS, **options}))


def _one_native_thread():
    """A team gains little on these models, and stalls when the machine is busy."""
    return mock.patch("torch.get_num_threads", return_value=1)


def local(target, **options):
    with _one_native_thread():
        return dist_specdec.start(target, runtime="local", **_DEFAULTS | options)


def dictate_chains(monkeypatch, chains):
    """Make `chain: auto` draft these lengths in turn, as fixed chains for the whole batch."""

    def choose(proposer, sequences, load):
        proposer._shapes |= dict.fromkeys((s.slot for s in sequences), Shape.chain(next(chains)))

    monkeypatch.setattr(ChainProposer, "_choose", choose)


@contextmanager
def sharing_ranks(plans):
    """A handle for each plan. They have one target and placement, so one set of ranks serves."""
    with ExitStack() as stack:
        driver = launch(replace(plans[0], alternatives=tuple(plans[1:])), stack)

        def handle(index):
            def submit(request, deliver):
                driver.use_variant(index)
                return driver.submit(request, deliver)

            view = SimpleNamespace(submit=submit, status=driver.status)
            return stack.enter_context(dist_specdec.Engine(view, ExitStack()))

        yield [handle(index) for index in range(len(plans))]


class _ThreadGroup(Group):
    def __init__(self, rank, barrier, slots):
        super().__init__(rank, len(slots))
        self._barrier, self._slots = barrier, slots

    def all_gather(self, x):
        self._slots[self.rank] = x
        self._barrier.wait()
        gathered = torch.stack(self._slots)
        self._barrier.wait()
        return gathered

    def broadcast(self, x, source):
        return self.all_gather(x)[source]

    def all_reduce(self, parts, reduction, exact, *add):
        return super().all_reduce(parts, reduction, True, *add)  # threads have no ring


class ThreadRanks:
    """Real ranks on threads, which start at once. Every step and every rank's answer is kept."""

    replaceable = False

    def __init__(self, plan, draft_sampler=Sampler, target_sampler=Sampler):
        self.plan, self.steps, self.answers = plan, [], []
        self.runners = {}  # by rank
        self._samplers = {"draft_sampler": draft_sampler, "target_sampler": target_sampler}
        self._meetings = {
            ranks: (threading.Barrier(len(ranks), timeout=60), [None] * len(ranks))
            for ranks in (plan.placement.world, plan.placement.target, plan.placement.draft)
            if ranks
        }

    def _groups(self, store, rank, *_):
        return {
            ranks: _ThreadGroup(ranks.index(rank), *meeting)
            for ranks, meeting in self._meetings.items()
            if rank in ranks
        }

    def start(self, progress):
        def load(rank):
            def make_runner(*arguments):
                if self.plan.teacher_forcing:
                    return ForcingRunner(*arguments)
                self.runners[rank] = Runner(*arguments, **self._samplers)
                return self.runners[rank]

            return loading.Rank(self.plan, rank, torch.device("cpu"), None, progress, make_runner)

        self._pool = ThreadPoolExecutor(len(self.plan.placement.world))
        with _one_native_thread(), mock.patch.object(loading, "form_groups", self._groups):
            self.ranks = list(self._pool.map(load, self.plan.placement.world))
        return [rank.info for rank in self.ranks]

    def step(self, step, meanwhile):
        self.steps.append(step)
        answers = self._pool.map(lambda rank: rank.step(step), self.ranks)
        meanwhile()
        self.answers.append(list(answers))
        return self.answers[-1][0]

    def use_variant(self, index):
        for rank in self.ranks:
            rank.use_variant(index)

    def check(self):
        pass

    def silent(self):
        return []

    def drop(self, lost):
        self.stop()

    def stop(self):
        self._pool.shutdown()


@contextmanager
def threaded(target, kind=ThreadRanks, teacher_forcing=False, **options):
    """Yields a handle and its `ThreadRanks`. Among the options may be that class's samplers."""
    samplers = [options.pop(role, Sampler) for role in ("draft_sampler", "target_sampler")]
    ranks = kind(replace(plan(target, **options), teacher_forcing=teacher_forcing), *samplers)
    driver, stack = Driver(ranks.plan, ranks), ExitStack()
    stack.callback(driver.close)
    with dist_specdec.Engine(driver, stack) as engine:
        assert driver.wait_until_ready(120)
        yield engine, ranks
