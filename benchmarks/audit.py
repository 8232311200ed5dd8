"""Simulates audits: how much they certify, and how often their claim is false.

    python benchmarks/audit.py EXPECTED.csv [--runs 1000]

EXPECTED.csv has `path`, `dice` and `segment_entropy`; its rows under breast/ are resampled.
"""

import argparse
import csv
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from uctk.core.records import Array
from uctk.review.draws import Draws
from uctk.review.ladder import BAD, GOOD, UNKNOWN, most_bad

MASKS = 20_000
RISK = 0.1
MIN_DICE = 0.7
PAGE_QUEUE = 4
Archive = Callable[[np.random.Generator], Array]
"""Gives which masks are bad, best-ranked first."""


def resampled(table: Path) -> Archive:
    with table.open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["path"].startswith("breast/")]
    rows.sort(key=lambda row: float(row["segment_entropy"]))
    is_bad = np.array([float(row["dice"]) < MIN_DICE for row in rows])

    def archive(random: np.random.Generator) -> Array:
        ranks = random.integers(len(rows), size=MASKS)
        return is_bad[ranks[np.argsort(ranks / len(rows) + random.normal(0, 0.01, MASKS))]]

    return archive


def with_risk(risks: Array) -> Archive:
    return lambda random: random.random(MASKS) < risks


def just_over_the_limit(_: np.random.Generator) -> Array:
    """Every cut holds one bad mask too many, which is the worst case."""
    return np.diff(most_bad(np.arange(1, MASKS + 1), RISK) + 1, prepend=0) > 0


def other_archives() -> dict[str, Archive]:
    place = (np.arange(MASKS) + 0.5) / MASKS

    def rising_at(middle: float, steepness: float) -> Array:
        return 0.01 + 0.9 / (1 + np.exp((middle - place) * steepness))

    return {
        "3% bad throughout": with_risk(np.full(MASKS, 0.03)),
        "rises late": with_risk(rising_at(0.8, 15)),
        "rises midway": with_risk(rising_at(0.45, 10)),
        "rises early": with_risk(rising_at(0.12, 30)),
        "rises evenly to 40%": with_risk(0.4 * place),
        "a step midway": with_risk(np.where(place < 0.5, 0.02, 0.8)),
        "the best 1% are often bad": with_risk(rising_at(0.6, 15) + 0.4 * (place < 0.01)),
        "useless score, 12% bad": with_risk(np.full(MASKS, 0.12)),
    }


def audit(is_bad: Array, seed: int, budgets: tuple[int, ...], in_tables: bool) -> Iterator[Array]:
    """Yields the proved cuts after each answer, with the budget raised whenever it is used up."""
    draws = Draws.plan(len(is_bad), 0, RISK, budgets[0], seed)
    verdicts = np.full(len(is_bad), UNKNOWN, np.int8)
    for budget in budgets:
        draws.set_budget(budget)
        while waiting := draws.draw(verdicts, draws.batch_size(verdicts) if in_tables else PAGE_QUEUE):
            judged = waiting if in_tables else waiting[:1]
            verdicts[judged] = np.where(is_bad[judged], BAD, GOOD)
            yield draws.proved(verdicts)


def simulate(archive: Archive, runs: int, budgets: tuple[int, ...], in_tables: bool) -> str:
    shares, false_at_the_end, false_at_any_time = [], [], []
    for seed in range(runs):
        is_bad = archive(np.random.default_rng(seed))
        is_false = np.r_[False, is_bad.cumsum() > most_bad(np.arange(1, MASKS + 1), RISK)]
        claims = [cuts.max(initial=0) for cuts in audit(is_bad, seed, budgets, in_tables)]
        shares.append(claims[-1] / max(np.flatnonzero(~is_false)[-1], 1))
        false_at_the_end.append(is_false[claims[-1]])
        false_at_any_time.append(is_false[claims].any())
    share = f"{np.mean(shares):.1%} ± {np.std(shares) / runs**0.5:.1%}" if max(shares) < 2 else "-"
    nothing = np.mean(np.equal(shares, 0))
    return f"{share} | {nothing:.1%} | {np.mean(false_at_the_end):.1%} | {np.mean(false_at_any_time):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--runs", type=int, default=1000)
    arguments = parser.parse_args()
    breast = resampled(arguments.table)

    def report(name: str, archive: Archive, budgets: tuple[int, ...], in_tables: bool = True) -> None:
        result = simulate(archive, arguments.runs, budgets, in_tables)
        print(f"| {name} | {' then '.join(map(str, budgets))} | {result} |", flush=True)

    print(
        "| Archive | Decisions | Share of perfect | Nothing proved | False at the end | False at any time |"
    )
    report("BrEaST, on the page", breast, (200,), in_tables=False)
    for budgets in ((200,), (100,), (400,), (200, 400)):
        report("BrEaST", breast, budgets)
    for name, archive in other_archives().items():
        report(name, archive, (200,))
    report("BrEaST, useless score", lambda random: random.permutation(breast(random)), (200,))
    report("just over the limit, on the page", just_over_the_limit, (200,), in_tables=False)
    report("just over the limit", just_over_the_limit, (200, 400))


if __name__ == "__main__":
    main()
