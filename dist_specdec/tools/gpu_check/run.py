"""Running the parts in turn, and printing and reporting what they find."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

from dist_specdec.tools.gpu_check.checks import Finding
from dist_specdec.tools.gpu_check.isolation import Part, run_part
from dist_specdec.tools.gpu_check.report import Report

_INDENT = " " * 8  # the width of a verdict's column


def run_parts(parts: Iterable[Part], kind: str, path: Path, say: Callable[[str], None]) -> bool:
    """Run the parts on devices of this kind, and return whether no check failed.

    Findings go to stdout and to a report at `path`, and progress to `say`.
    """
    report = Report(path)
    verdicts: Counter[str] = Counter()
    gpus = Counter(gpu["name"] for gpu in report.content["gpus"])
    versions = report.content["versions"]
    machine = [f"{count} x {name}" for name, count in gpus.items()]
    print(", ".join([*machine, f"torch {versions['torch']}", f"Triton {versions['triton']}"]))
    for part in parts:
        if not part.skipped:
            say(f"Running {part.name}")
        with closing(run_part(part, kind)) as findings:
            for finding in findings:
                report.add(part.name, finding)
                verdicts[finding.verdict] += 1
                print(_describe(part, finding), flush=True)
    report.finish(passed=not verdicts["failed"])
    print(f"\n{verdicts['ok']} passed, {verdicts['failed']} failed, {verdicts['skipped']} skipped.")
    say(f"The report is in {path}")
    return not verdicts["failed"]


def _describe(part: Part, finding: Finding) -> str:
    """A line with the verdict, and under it the figures or the error."""
    verdict = "FAILED" if finding.verdict == "failed" else finding.verdict
    lines = [f"{verdict:<{len(_INDENT)}}{part.name}: {finding.name} ({finding.seconds:.1f} s)"]
    if finding.figures:
        lines.append(_INDENT + ", ".join(f"{k} {v:g}" for k, v in finding.figures.items()))
    if finding.error:
        lines.append(textwrap.indent(finding.error, _INDENT))
    return "\n".join(lines)
