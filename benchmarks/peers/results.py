"""Timed runs, their summary and its tables."""

from dataclasses import dataclass
from statistics import median

from contestants import Contestant
from prompts import Prompt

LONG_ANSWER = 32  # tokens; the rate of a shorter one rests on a few rounds
LONGEST_PROMPTS = 2  # whose first-token times are reported


@dataclass(frozen=True)
class Run:
    """One contestant's answer to one question, and its times."""

    contestant: str
    question_id: int
    repeat: int
    token_ids: list[int]
    ttft_s: float
    decode_s: float

    @property
    def decode_tokens_per_s(self) -> float | None:
        """None when the whole answer arrived at once."""
        decoded = len(self.token_ids) - 1
        return decoded / self.decode_s if decoded and self.decode_s else None


@dataclass(frozen=True)
class Summary:
    """One contestant's results. Its mappings are by question id, with medians over the repeats."""

    contestant: str
    runs: int
    median_decode_tokens_per_s: float | None
    median_ttft_s: float
    identical_to_plain: int | None  # answers that equal the same engine's plain ones
    # Each long answer's rate over that of the first `dist_specdec:0` among the contestants.
    relative_rates: dict[int, float]
    longest_prompts_ttft_s: dict[int, float]


def summarize(
    contestants: list[Contestant], prompts: list[Prompt], runs: list[Run]
) -> list[Summary]:
    """A summary for each contestant, all of whom have answered the same questions."""

    def runs_of(contestant: Contestant) -> list[Run]:
        own = (run for run in runs if run.contestant == contestant.name)
        return sorted(own, key=lambda run: (run.question_id, run.repeat))

    ours = [each for each in contestants if each.engine == "dist_specdec" and each.chain == 0]
    base_rates = _long_answers_rates(runs_of(ours[0])) if ours else {}
    longest = sorted(prompts, key=lambda prompt: -len(prompt.token_ids))[:LONGEST_PROMPTS]
    summaries = []
    for contestant in contestants:
        own = runs_of(contestant)
        rates = [run.decode_tokens_per_s for run in own if run.decode_tokens_per_s]
        plain = [each for each in contestants if each.is_plain_form_of(contestant)]
        identical = None
        if contestant.chain and plain:
            closest = max(plain, key=lambda each: len(each.settings))
            pairs = zip(own, runs_of(closest), strict=True)
            identical = sum(run.token_ids == other.token_ids for run, other in pairs)
        relative_rates = {
            question: rate / base_rates[question]
            for question, rate in _long_answers_rates(own).items()
            if question in base_rates
        }
        first_tokens = {
            prompt.question_id: median(
                run.ttft_s for run in own if run.question_id == prompt.question_id
            )
            for prompt in longest
        }
        summaries.append(
            Summary(
                contestant=contestant.name,
                runs=len(own),
                median_decode_tokens_per_s=median(rates) if rates else None,
                median_ttft_s=median(run.ttft_s for run in own),
                identical_to_plain=identical,
                relative_rates=relative_rates,
                longest_prompts_ttft_s=first_tokens,
            )
        )
    return summaries


def _long_answers_rates(runs: list[Run]) -> dict[int, float]:
    """By question id, the median rate of the answers that are long enough to have a steady one."""
    rates: dict[int, list[float]] = {}
    for run in runs:
        if len(run.token_ids) >= LONG_ANSWER and run.decode_tokens_per_s:
            rates.setdefault(run.question_id, []).append(run.decode_tokens_per_s)
    return {question: median(each) for question, each in rates.items()}


def report(summaries: list[Summary], prompts: list[Prompt]) -> str:
    """The summaries as a table, and then each answer's relative rate, if any has one."""
    lengths = {prompt.question_id: len(prompt.token_ids) for prompt in prompts}
    longest = [f"TTFT s at {lengths[each]} tokens" for each in summaries[0].longest_prompts_ttft_s]
    header = ["contestant", "decode tokens/s", "worst x ours", "TTFT s", *longest]
    rows = [[*header, "identical to plain"]]
    for each in summaries:
        rows.append(
            [
                each.contestant,
                _figure(each.median_decode_tokens_per_s),
                _figure(min(each.relative_rates.values(), default=None)),
                _figure(each.median_ttft_s),
                *map(_figure, each.longest_prompts_ttft_s.values()),
                "-"
                if each.identical_to_plain is None
                else f"{each.identical_to_plain}/{each.runs}",
            ]
        )
    questions = sorted({question for each in summaries for question in each.relative_rates})
    if not questions:
        return _aligned(rows)
    by_question = [["question", *map(str, questions)]] + [
        [each.contestant, *(_figure(each.relative_rates.get(question)) for question in questions)]
        for each in summaries
    ]
    caption = f"Rate over our plain decoding, where both answers have {LONG_ANSWER} tokens or more:"
    return f"{_aligned(rows)}\n\n{caption}\n{_aligned(by_question)}"


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _aligned(rows: list[list[str]]) -> str:
    """A table whose first column is flush left, and whose others are flush right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in rows
    )
