"""What `bench` concludes from made-up timings."""

import numpy as np
import pytest
import yaml
from scipy import stats

from dist_specdec.client.prompts_file import Entry
from dist_specdec.config.options import Options
from dist_specdec.results import Result, Stats
from dist_specdec.tools.bench import display
from dist_specdec.tools.bench.pairing import compare
from dist_specdec.tools.bench.plot import draw
from dist_specdec.tools.bench.report import summarise
from dist_specdec.tools.bench.sweep import PLAIN, Arm, Trial
from dist_specdec.tools.bench.winner import find_winners

SHORT, LONG, AUTO = (Arm("heads/$a$", chain) for chain in (2, 8, "auto"))
OPTIONS = [Options(target="models/$t$", draft="heads/$a$", tp=2, draft_tp=1)]
BASE = np.array([10.0, 20, 40, 80, 160])  # prompts differ far more than arms do
JITTER = np.array([1.02, 0.98, 1.01, 0.99, 1])


def timed(arm, rates):
    """An arm's trials with these rates, `[repeats, prompts]`. A rate of 0 means no round."""
    trials = []
    for (_, prompt), rate in np.ndenumerate(np.atleast_2d(rates)):
        result = Result("length", stats=Stats(rounds=int(rate > 0), decode_tokens_per_s=rate))
        trials.append(Trial(arm, [Entry(1, None)], [result], 1.0, [True], prompt))
    return trials


def sweep_of(rates):
    return [trial for arm, own in rates.items() for trial in timed(arm, own)]


CLOSE_RACE = {PLAIN: BASE, SHORT: 1.5 * BASE * JITTER, LONG: 0.8 * BASE, AUTO: 1.49 * BASE}


@pytest.mark.parametrize(
    ("repeats", "prompts"), [(1, 2), (1, 3), (3, 13), (1, 500), (6, 1), (5, 3), (2, 4)]
)
def test_the_interval_is_that_of_scipys_paired_t_test(repeats, prompts):
    ours, theirs = np.random.default_rng(0).normal(3, 0.2, (2, repeats, prompts))
    found = compare(timed(SHORT, np.exp(ours)), timed(PLAIN, np.exp(theirs)))
    samples = [logs.mean(axis=0) if prompts >= 4 else logs.ravel() for logs in (ours, theirs)]
    expected = stats.ttest_rel(*samples).confidence_interval(0.95)
    assert np.log(found.interval) == pytest.approx(expected, rel=1e-4)
    assert np.log(found.ratio) == pytest.approx(np.mean(expected))
    assert found.samples == len(samples[0])


def test_equal_arms_differ_one_time_in_twenty_though_each_prompt_favours_one():
    random = np.random.default_rng(0)

    def verdict():
        favour = random.normal(0, 0.2, 5)  # the same in every repeat
        rates = BASE * np.exp(favour + random.normal(0, 0.02, (4, 5)))
        return compare(timed(SHORT, rates), timed(PLAIN, [BASE] * 4)).verdict

    assert 10 <= sum(verdict() != "within noise" for _ in range(400)) <= 30


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1.05, "faster"), (1.01, "within noise"), (0.95, "slower")]
)
def test_a_small_difference_shows_among_very_different_prompts(factor, verdict):
    plain, row = summarise(sweep_of({PLAIN: BASE, SHORT: factor * BASE * JITTER}), 0)
    assert (plain.tokens_per_s, plain.quartiles, plain.paired) == (40, (20, 80), None)
    assert row.paired.verdict == verdict
    assert row.paired.ratio == pytest.approx(factor, rel=1e-3)


def test_answers_without_a_round_are_left_out():
    found = compare(timed(SHORT, [0, 30]), timed(PLAIN, [0, 10]))
    assert (found.ratio, found.interval, found.verdict) == (pytest.approx(3), None, "unknown")
    trials = sweep_of({PLAIN: [0, 0], SHORT: [0, 0]})
    rows = summarise(trials, 0)
    assert [(row.quartiles, row.paired) for row in rows] == [(None, None)] * 2
    assert find_winners(trials, OPTIONS) == []


@pytest.mark.parametrize(
    ("rates", "headline", "doubt", "drafting"),
    [
        (
            CLOSE_RACE,
            "$a$ x 2, at 1.50x (1.47-1.53) the speed of plain decoding.",
            "within noise over: $a$ x auto.",
            {"draft": "heads/$a$", "draft_tp": 1, "chain": 2},
        ),
        ({PLAIN: BASE, LONG: 0.8 * BASE * JITTER}, "plain.", "is beyond noise.", {}),
        ({PLAIN: BASE, LONG: 0.99 * BASE * JITTER}, "plain.", "within noise over: $a$ x 8.", {}),
        (
            {PLAIN: [10], AUTO: [12]},
            "$a$ x auto, at 1.20x the speed of plain decoding.",
            "Raise --repeats or --num-prompts.",
            {"draft": "heads/$a$", "draft_tp": 1, "chain": "auto"},
        ),
    ],
)
def test_the_winner_is_printed_as_a_config_that_says_how_sure_it_is(
    rates, headline, doubt, drafting, capsys
):
    trials = sweep_of(rates)
    display.print_winners(find_winners(trials, OPTIONS), summarise(trials, 0), None)
    printed = capsys.readouterr().out
    first, second, *_ = printed.splitlines()
    assert first == f"# Fastest with 1 stream: {headline}" and second.endswith(doubt)
    assert yaml.safe_load(printed) == {"target": "models/$t$", "tp": 2, **drafting}


def test_the_table_has_the_spread_and_the_verdict(capsys):
    display.print_tables(summarise(sweep_of(CLOSE_RACE), 0), None, None)
    lines = [
        line.split("|")[2:9] for line in capsys.readouterr().out.splitlines() if " all " in line
    ]
    plain, short, *_ = ([cell.strip() for cell in line] for line in lines)
    assert plain == ["plain", "1", "40.0", "20.0-80.0", "1.00x", "-", "-"]
    assert short[2:4] + short[5:] == ["60.6", "29.4-118.8", "1.50x (1.47-1.53)", "faster"]


def test_the_plot_has_a_title_error_bars_and_the_plain_baseline():
    trials = sweep_of(CLOSE_RACE)
    rows = summarise(trials, 0)
    figure = draw(rows, find_winners(trials, OPTIONS), OPTIONS[0].target, None)
    speed = figure.axes[0]
    assert figure.get_suptitle() == "Speculative decoding of $t$"
    (baseline,) = (line for line in speed.lines if line.get_label() == "plain decoding")
    assert list(baseline.get_xdata()) == [1, 1]
    names = [name.get_text() for name in speed.get_yticklabels()]
    bars = {
        names[int(y)]: (low, high)
        for each in speed.collections
        for (low, y), (high, _) in each.get_segments()
    }
    assert len(bars) == 3 and bars["$a$ x 2, 1 stream"] == pytest.approx((1.47, 1.53), abs=0.005)
