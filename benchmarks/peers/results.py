"""Timed runs, their summary and its table."""

from dataclasses import dataclass
from statistics import median

from contestants import Contestant


@dataclass(frozen=True)
class Run:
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
    contestant: str
    runs: int
    median_decode_tokens_per_s: float | None
    median_ttft_s: float
    identical_to_plain: int | None


def summarize(contestants: list[Contestant], runs: list[Run]) -> list[Summary]:
    """A contestant's outputs are compared with chain 0 of the same engine and settings."""
    plain_names = {each.family: each.name for each in contestants if each.chain == 0}
    outputs = {(run.contestant, run.question_id, run.repeat): run.token_ids for run in runs}
    summaries = []
    for contestant in contestants:
        own = [run for run in runs if run.contestant == contestant.name]
        rates = [run.decode_tokens_per_s for run in own if run.decode_tokens_per_s]
        identical = None
        if contestant.chain and (plain := plain_names.get(contestant.family)):
            identical = sum(
                run.token_ids == outputs[plain, run.question_id, run.repeat] for run in own
            )
        rate = median(rates) if rates else None
        ttft_s = median(run.ttft_s for run in own)
        summaries.append(Summary(contestant.name, len(own), rate, ttft_s, identical))
    return summaries


def table(summaries: list[Summary]) -> str:
    width = max(len("contestant"), *(len(row.contestant) for row in summaries))
    lines = [f"{'contestant':<{width}}  decode tokens/s  TTFT s  identical to plain"]
    for row in summaries:
        rate = f"{row.median_decode_tokens_per_s:.1f}" if row.median_decode_tokens_per_s else "-"
        same = "-" if row.identical_to_plain is None else f"{row.identical_to_plain}/{row.runs}"
        lines.append(f"{row.contestant:<{width}}  {rate:>15}  {row.median_ttft_s:6.2f}  {same:>18}")
    return "\n".join(lines)
