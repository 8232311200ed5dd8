"""Which frames of the archive go into the next batch."""

import heapq
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from uctk.annotate.annotators import Annotator
from uctk.annotate.project import Project
from uctk.core.errors import InputError, NoImageError, some
from uctk.core.parallel import Progress, ordered_map
from uctk.core.records import Array
from uctk.data.annotations.records import Labelled
from uctk.data.datasets.duplicates import SignatureSet, describe, signature
from uctk.data.datasets.item import Item
from uctk.data.datasets.patients import named_patients
from uctk.data.readers.scans import open_scan
from uctk.settings import ProposeSettings

log = logging.getLogger(__name__)

_FRAMES_TRIED = 4  # for each that a clip may give


@dataclass
class Candidate:
    proposal: Labelled
    signature: Array
    features: Array
    patient: str


class Chooser:
    def __init__(
        self, project: Project, settings: ProposeSettings, annotator: Annotator | None, min_score: float
    ) -> None:
        self._project, self._settings, self._annotator, self._min_score = (
            project,
            settings,
            annotator,
            min_score,
        )
        known, names = project.known(), [item.name for item in project.archive]
        self._taken = {(image.source, image.frame) for image in known.values()}
        self._rng = np.random.default_rng([settings.seed, len(known)])
        self._patients = dict(zip(names, named_patients(names, project.about.groups) or names, strict=True))
        self._tested = {self._patients.get(str(image.source)) for image in project.about.test}
        self._test, self._seen, self._counts = SignatureSet(), SignatureSet(), Counter[str]()
        tested = {image.name for image in project.about.test}
        signatures = ordered_map(lambda name: describe(Item(project.images, name))[0], known)
        for name, own in zip(known, signatures, strict=True):
            (self._test if name in tested else self._seen).add(own)
        self.passed_over = Counter[str]()
        self._unread: list[str] = []

    def _frames(self, item: Item, rng: np.random.Generator) -> list[Candidate]:
        scan, found = open_scan(item), []
        if scan.kind == "volume":
            raise InputError("labelling tools take still images, not volumes")
        numbered = (
            (f.index if scan.kind == "clip" else None, f)
            for f in scan.frames(self._project.about.inputs.stride)
        )
        fresh = (pair for pair in numbered if (item.name, pair[0]) not in self._taken)
        for index, frame in heapq.nsmallest(
            _FRAMES_TRIED * self._settings.per_clip, fresh, lambda _: rng.random()
        ):
            pixels = frame.load()
            own = signature(pixels)
            shapes, features = self._annotator(pixels, scan.geometry) if self._annotator else ([], own)
            kept = tuple(shape for shape in shapes if (shape.score or 0) >= self._min_score)
            proposal = Labelled("", *scan.geometry.shape[::-1], kept, "model", item.name, index)
            found.append(Candidate(proposal, own, features, self._patients[item.name]))
        return found

    def _candidates(self) -> Iterator[Candidate]:
        """In random order. Only those that are asked for are read."""

        def read(job: tuple[Item, np.random.Generator]) -> list[Candidate]:
            try:
                return self._frames(*job)
            except InputError as error:
                self._unread += [] if isinstance(error, NoImageError) else [f"{job[0].name} ({error})"]
                return []

        items = [
            i
            for i in self._project.archive
            if (i.name, None) not in self._taken and self._patients[i.name] not in self._tested
        ]
        jobs = ((items[index], self._rng.spawn(1)[0]) for index in self._rng.permutation(len(items)))
        return itertools.chain.from_iterable(
            ordered_map(read, jobs, self._annotator.workers if self._annotator else None)
        )

    def _admits(self, candidate: Candidate) -> bool:
        own = candidate.signature
        if self._counts[candidate.patient] >= self._settings.per_clip:
            self.passed_over["more frames of one clip or patient"] += 1
        elif self._test.has_near_duplicate(own) or (
            not self._settings.near_duplicates and self._seen.has_near_duplicate(own)
        ):
            self.passed_over["near-duplicates"] += 1
        else:
            self._counts[candidate.patient] += 1
            self._seen.add(own)
            return True
        return False

    def _doubtful_and_unlike(
        self, candidates: Iterable[Candidate], progress: Progress
    ) -> Iterator[Candidate]:
        """Each has the highest doubt times distance from the nearest of those taken before it."""
        most, pool = self._settings.size * self._settings.candidates, list[Candidate]()
        for candidate in itertools.islice(candidates, most):
            pool.append(candidate)
            progress("weighing", len(pool), most)
        progress("weighing", most, most)
        if not pool:
            return
        vectors = np.stack([candidate.features for candidate in pool])
        vectors = (vectors - vectors.mean(0)) / vectors.std(0).clip(1e-6)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-6)
        doubt, distance = np.array([1.001 - c.proposal.quality for c in pool]), np.full(len(pool), 2.0)
        for _ in pool:
            best = int((doubt * distance).argmax())
            if self._admits(pool[best]):
                yield pool[best]
                distance = np.minimum(distance, (1 - vectors @ vectors[best]).clip(0))
            distance[best] = -1

    def choose(self, progress: Progress) -> list[Candidate]:
        candidates, size, chosen = self._candidates(), self._settings.size, list[Candidate]()
        order: Iterator[Candidate] = filter(self._admits, candidates)
        if self._settings.select == "uncertainty":  # If the weighed ones run out, the rest follow at random.
            order = itertools.chain(self._doubtful_and_unlike(candidates, progress), order)
        for candidate in itertools.islice(order, size):
            chosen.append(candidate)
            progress("choosing", len(chosen), size)
        progress("choosing", size, size)
        if self._unread:
            log.warning("%d input(s) could not be used: %s.", len(self._unread), some(self._unread, 3))
        return chosen
