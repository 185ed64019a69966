"""What a start checks, in which order, and what serves in place of whatever fails."""

from collections.abc import Callable
from functools import partial

import torch

from dist_specdec.config.options import Options
from dist_specdec.config.plan import Checkpoint, Plan
from dist_specdec.errors import ConfigError
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.selection import choose_kernels, preferred_backend
from dist_specdec.parallel.group import Group
from dist_specdec.rank.graphs import GraphPool
from dist_specdec.rank.self_check import arithmetic, collectives, experts, search
from dist_specdec.rank.self_check.replay import ReplayCheck
from dist_specdec.rank.self_check.stand_in import StandIn, stand_ins
from dist_specdec.rank.self_check.verdicts import Verdicts

# Polls of about a microsecond each: long enough for a peer to compile a kernel.
PATIENCE = 1 << 25
_AVOID_KERNELS = "use --kernels torch"
_AVOID_PEER_MEMORY = "set NCCL_P2P_DISABLE=1"
_AVOID_GRAPHS = "use --no-graphs"
_MEND_NCCL = "check the GPUs' links with nccl-tests, or try NCCL_P2P_DISABLE=1"


def checked_options(plan: Plan, groups: dict[range, Group], device: torch.device) -> Options:
    """The plan's options, with `kernels` and `graphs` lowered to what works on all ranks.

    All ranks call this together, and get the same answer. A model's group gains `peer_memory` here,
    if that works too.
    """
    check = _SelfCheck(plan, groups, device)
    check.require_transport()
    if (kernels := check.working_kernels()) is None:
        return plan.options.model_copy(update={"kernels": "torch"})
    options = plan.options
    if kernels.name == "triton":
        check.add_peer_memory(kernels)
    if options.graphs and kernels.capturable and not check.graphs_work(kernels):
        options = options.model_copy(update={"graphs": False})
    for group in groups.values():
        if group.peer_memory:
            group.peer_memory.patience = 0
    return options


class _SelfCheck:
    """One rank's part in the check. Each method counts on those before it."""

    def __init__(self, plan: Plan, groups: dict[range, Group], device: torch.device) -> None:
        self._plan = plan
        self._device = device
        self._verdicts = Verdicts(groups[plan.placement.world], device)
        self._groups = list(groups.values())
        self._stand_ins: list[StandIn] = []
        if target := groups.get(plan.placement.target):
            attending = plan.attention_groups(draft=False)
            self._stand_ins += stand_ins(plan.target, target, False, plan.options, attending)
        if drafting := groups.get(plan.placement.draft):
            attending = plan.attention_groups(draft=True)
            for draft in (variant.draft for variant in plan.variants if variant.draft):
                self._stand_ins += stand_ins(
                    draft.checkpoint, drafting, draft.quantize, plan.options, attending
                )
        # The larger first: torch expects those that map memory together to have done so as often.
        holders = dict.fromkeys(group for group in (target, drafting) if group and group.size > 1)
        self._reducing = sorted(holders, key=lambda group: -group.size)

    def require_transport(self) -> None:
        """Nothing can serve in place of NCCL, and the ranks' agreement rests on it."""
        several = [group for group in self._groups if group.size > 1]
        # Experts' sums are exact in any order, so they use NCCL's own all-reduce.
        plan = self._plan
        models = [plan.target, *(each.draft.checkpoint for each in plan.variants if each.draft)]
        exact = plan.options.exact and not any(any(model.shape.experts) for model in models)
        check = partial(collectives.check_transport, several, exact, self._device)
        if cause := self._verdicts.failure(_MEND_NCCL, check):
            raise ConfigError(f"the ranks cannot exchange data reliably: {cause}; {_MEND_NCCL}")

    def working_kernels(self) -> Kernels | None:
        """The backend that the options ask for, or None if the torch kernels are to serve."""
        plan, options = self._plan, self._plan.options
        if (name := preferred_backend(options, self._device)) == "torch":
            return None
        by_name = options.model_copy(update={"kernels": name})
        dtype, vocab = getattr(torch, plan.dtype), plan.target.shape.vocab

        trees = any(not variant.why_no_trees for variant in plan.variants)

        def make(model: Checkpoint = plan.target) -> Kernels:
            return choose_kernels(by_name, model.shape, self._device, dtype)

        def check_layers() -> None:
            for stand_in in self._stand_ins:
                kernels, hidden = make(stand_in.checkpoint), stand_in.checkpoint.shape.hidden
                arithmetic.check_layers(stand_in, kernels, trees)
                for shape in dict.fromkeys(mixture.shape for mixture in stand_in.mixtures):
                    experts.check_router(kernels, shape, hidden)

        searches: list[Callable[[], None]] = [
            lambda: search.check_search(make()),
            lambda: search.check_runners_up(make(), vocab, [Group()]),
            lambda: search.check_runners_up(make(), vocab, self._reducing),
        ]
        cause = self._verdicts.failure(
            _AVOID_KERNELS,
            lambda: arithmetic.check_bookkeeping(make()),
            check_layers,
            lambda: arithmetic.check_sampler(make(), vocab, [Group()]),
            lambda: arithmetic.check_sampler(make(), vocab, self._reducing),
            *(searches if trees else []),
        )
        if cause is None:
            return make()
        if options.kernels == name:
            raise ConfigError(f"--kernels {name} failed its check: {cause}; {_AVOID_KERNELS}")
        self._verdicts.warn("Using the slower torch kernels", cause)
        return None

    def add_peer_memory(self, kernels: Kernels) -> None:
        """Give peer memory to the models' groups that lie on one host, or else to none."""
        connected: list[Group] = []

        def connect() -> None:
            for group in self._reducing:
                group.connect_peer_memory(self._device)
                if group.peer_memory:
                    group.peer_memory.patience = PATIENCE
                    connected.append(group)

        def check_layers() -> None:
            served = [each for each in self._stand_ins if each.group.peer_memory]
            collectives.check_peer_layers(served, kernels)

        if cause := self._verdicts.failure(
            _AVOID_PEER_MEMORY,
            connect,
            partial(collectives.check_peer_access, connected, kernels),
            partial(collectives.check_peer_turns, connected, kernels),
            check_layers,
        ):
            self._verdicts.warn("Using NCCL's slower all-reduce, not peer memory", cause)
            self._drop_peer_memory()

    def graphs_work(self, kernels: Kernels) -> bool:
        pool = GraphPool(self._device)
        check = ReplayCheck(self._stand_ins, self._groups, kernels, pool)
        cause = self._verdicts.failure(_AVOID_GRAPHS, check.warm_up, check.capture, check.replay)
        pool.release()
        if cause:
            self._verdicts.warn("Running more slowly, without CUDA graphs", cause)
            self._drop_peer_memory()  # a replay that went wrong may have left it out of step
        return cause is None

    def _drop_peer_memory(self) -> None:
        for group in self._reducing:
            group.peer_memory = None
