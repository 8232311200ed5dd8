"""An audit of a run's rows, as it is kept in the store."""

import json
import logging
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property

import msgspec
import numpy as np

from uctk.core.errors import UctkError
from uctk.core.records import Array, Row
from uctk.core.versions import Record
from uctk.metrics.ranking import DIRECTIONS, auroc, confidence_of
from uctk.review.draws import Draws, empties_to_sample
from uctk.review.ladder import BAD, GOOD, UNKNOWN
from uctk.review.store import Decision, Store
from uctk.settings.review import DEFAULT_BUDGET, DEFAULT_RISK, AuditSettings

log = logging.getLogger(__name__)

_CURRENT = "audit"
_FEWEST_TO_LEARN = 40
_FEWEST_OF_A_KIND = 8
_CLEARLY_BETTER = 0.03
"""In AUROC. A smaller lead on so few decisions is mostly luck."""
_MOST_LAPSED = 0.1
"""Where more of its masks have changed, an audit is about another run."""

Rows = Mapping[str, Row]
"""By key, the rows whose mask and image are as they were scored."""


class Population(Record, frozen=True):
    score: str
    masks: list[str]
    """Keys, best first."""
    empties: list[str]
    """The keys of a uniform sample of the empty rows."""
    empty_rows: int


def _confidence(row: Row | None, score: str) -> float:
    """A mask that has no score, or that has changed, ranks last."""
    return -np.inf if row is None or getattr(row, score) is None else confidence_of(row, score)


def _best_score(masks: Rows, decisions: Mapping[str, Decision]) -> str:
    """Predicted Dice, or else segment entropy, unless enough decisions show that another ranks better."""
    at_hand = [name for name in DIRECTIONS if any(getattr(row, name) is not None for row in masks.values())]
    has_predicted_dice = all(row.predicted_dice is not None for row in masks.values())
    default = "predicted_dice" if has_predicted_dice else "segment_entropy"
    judged = [key for key, decision in decisions.items() if decision.verdict and key in masks]
    is_good = np.array([decisions[key].verdict == "accept" for key in judged], bool)
    if len(judged) < _FEWEST_TO_LEARN or min(is_good.sum(), (~is_good).sum()) < _FEWEST_OF_A_KIND:
        return default

    def merit(name: str) -> float:
        area = auroc(np.array([_confidence(masks[key], name) for key in judged]), is_good) or 0
        return area + (_CLEARLY_BETTER if name == default else 0)

    return max(at_hand, key=merit, default=default)


def _ranked(keys: Sequence[str], rows: Rows, decisions: Mapping[str, Decision]) -> tuple[str, list[str]]:
    """The score, and the keys by it."""
    score = _best_score({key: rows[key] for key in keys if key in rows}, decisions)
    return score, sorted(keys, key=lambda key: (-_confidence(rows.get(key), score), key))


class Audit:
    """Whatever changes it must do so inside a transaction of the store."""

    def __init__(self, store: Store, number: int, population: Population, draws: Draws) -> None:
        self._store = store
        self.number = number
        self.population = population
        self.draws = draws
        self._lapsed: tuple[Rows, Array] | None = None

    @staticmethod
    def current(store: Store, known: "Audit | None" = None) -> "Audit | None":
        """The audit in progress. With `known`, a population that is still the same is not read again."""
        if (note := store.note(_CURRENT)) is None:
            return None
        number = int(note)
        draws = msgspec.json.decode(store.audits()[number], type=Draws)
        if known and (known.number, known.draws.first_cut) == (number, draws.first_cut):
            known.draws = draws
            return known
        return Audit(store, number, msgspec.json.decode(store.population(number), type=Population), draws)

    @staticmethod
    def open(store: Store, rows: Rows, settings: AuditSettings) -> "Audit":
        """Each risk has an audit of its own, since draws cannot prove a risk that was chosen from them."""
        audit = Audit.current(store)
        risk = settings.risk or (audit.draws.risk if audit else DEFAULT_RISK)
        budget = settings.budget or (audit.draws.budget if audit else DEFAULT_BUDGET)
        if audit and audit.draws.risk != risk:
            earlier = [n for n, text in store.audits().items() if json.loads(text)["risk"] == risk]
            audit = None
            if earlier:
                store.set_note(_CURRENT, earlier[-1])
                audit = Audit.current(store)
        if audit and not settings.restart and audit.lapsed(rows).mean() > _MOST_LAPSED:
            log.warning("Over a tenth of the audited rows have changed, so a new audit begins.")
            audit = None
        if audit is None or settings.restart:
            return Audit._begin(store, rows, msgspec.structs.replace(settings, risk=risk, budget=budget))
        if settings.budget:
            audit.draws.set_budget(settings.budget)
            audit._save()
        return audit

    @staticmethod
    def _begin(store: Store, rows: Rows, settings: AuditSettings) -> "Audit":
        assert settings.risk and settings.budget
        masks = [key for key, row in rows.items() if row.area_px]
        empties = sorted(key for key, row in rows.items() if not row.area_px)
        if not masks and not empties:
            raise UctkError("There is nothing to audit: every row is an error, or has changed since scoring.")
        if settings.learn and not _FEWEST_TO_LEARN <= settings.learn <= settings.budget / 2:
            raise UctkError(f"learn must be at least {_FEWEST_TO_LEARN}, and at most half of the budget.")
        number = len(store.audits()) + 1
        seed = secrets.randbits(31) if settings.seed is None else settings.seed + number
        sampled = empties_to_sample(len(masks), len(empties), settings.budget)
        sample = np.random.default_rng([seed, 1]).choice(len(empties), sampled, replace=False)
        score, masks = _ranked(masks, rows, store.decisions())
        population = Population(score, masks, [empties[index] for index in sample], len(empties))
        draws = Draws.plan(len(masks), sampled, settings.risk, settings.budget, seed, settings.learn)
        audit = Audit(store, number, population, draws)
        audit._save(with_population=True)
        store.set_note(_CURRENT, number)
        return audit

    def _save(self, with_population: bool = False) -> None:
        population = msgspec.json.encode(self.population).decode() if with_population else None
        self._store.save_audit(self.number, msgspec.json.encode(self.draws).decode(), population)

    @cached_property
    def keys(self) -> list[str]:
        """By position."""
        return self.population.masks + self.population.empties

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {key: position for position, key in enumerate(self.keys)}

    def lapsed(self, rows: Rows) -> Array:
        """Whether each position's mask has changed. It is worked out once for the same `rows`."""
        if self._lapsed is None or self._lapsed[0] is not rows:
            self._lapsed = rows, np.array([key not in rows for key in self.keys])
        return self._lapsed[1]

    def verdicts(self) -> Array:
        """On the model's masks: one that had to be corrected is bad."""
        verdicts = np.full(len(self.keys), UNKNOWN, np.int8)
        for key, decision in self._store.decisions().items():
            if decision.verdict and key in self._positions:
                verdicts[self._positions[key]] = GOOD if decision.verdict == "accept" else BAD
        return verdicts

    def _rank_again(self, rows: Rows) -> None:
        """With what the survey has shown."""
        score, masks = _ranked(self.population.masks, rows, self._store.decisions())
        earlier = self.keys
        self.population = msgspec.structs.replace(self.population, score=score, masks=masks)
        del self.keys, self._positions
        self._lapsed = None
        moved = {position: self._positions[earlier[position]] for position in self.draws.drawn}
        self.draws.drawn = list(moved.values())
        self.draws.passed_over = {moved[position] for position in self.draws.passed_over}
        self.draws.given_up = {moved[position] for position in self.draws.given_up}

    def after_table(self, keys: Sequence[str]) -> None:
        """Notes which draws a table skipped. `keys` are those that it decided anew."""
        answered = {self._positions.get(key, -1) for key in keys}.intersection(self.draws.drawn)
        if answered or not keys:
            self.draws.pass_over(self.verdicts(), answered)
            self._save()

    def draw(self, rows: Rows, count: int | None = None) -> list[Row]:
        """The rows to judge next: at least `count` if the audit needs so many, or else a table's worth."""
        before = msgspec.json.encode(self.draws)
        was_surveying = self.draws.first_cut is None
        if self.draws.survey >= _FEWEST_TO_LEARN and self.draws.is_survey_done(self.verdicts()):
            self._rank_again(rows)
        verdicts = self.verdicts()
        while True:
            waiting = self.draws.draw(verdicts, count or self.draws.batch_size(verdicts))
            lapsed = {position for position in waiting if self.keys[position] not in rows}
            if not lapsed:
                break
            self.draws.given_up |= lapsed
        if msgspec.json.encode(self.draws) != before:
            self._save(with_population=was_surveying and self.draws.first_cut is not None)
        return [rows[self.keys[position]] for position in waiting]
