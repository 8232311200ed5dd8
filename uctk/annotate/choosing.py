"""Which frames of the archive go into the next batch."""

import heapq
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from uctk.annotate.annotators import Annotator
from uctk.annotate.project import Project
from uctk.core.errors import InputError, NoImageError, some
from uctk.core.parallel import Progress, ordered_map
from uctk.core.records import Array
from uctk.data.annotations.records import Labelled
from uctk.data.datasets.duplicates import SignatureSet, scan_signature, signature
from uctk.data.datasets.item import Item
from uctk.data.datasets.patients import Patients
from uctk.data.readers.scans import open_scan
from uctk.settings import ProposeSettings

log = logging.getLogger(__name__)

_FRAMES_TRIED = 4  # for each that a clip may give


@dataclass
class ScoredFrame:
    """A frame that the batch may take."""

    proposal: Labelled
    signature: Array
    features: Array
    patient: str


class Chooser:
    def __init__(
        self, project: Project, settings: ProposeSettings, annotator: Annotator | None, min_score: float
    ) -> None:
        self._project = project
        self._settings = settings
        self._annotator = annotator
        self._min_score = min_score
        known = project.known()
        self._taken = {(image.source, image.frame) for image in known.values()}
        self._rng = np.random.default_rng([settings.seed, len(known)])
        self._patients = Patients(project.archive, project.about.groups)
        archive = Path(project.about.archive)
        self._test_patients = {self._patients.of(Item(archive, str(i.source))) for i in project.about.test}
        self._test_signatures = SignatureSet()
        self._signatures = SignatureSet()
        tested = {image.name for image in project.about.test}
        signatures = ordered_map(lambda name: scan_signature(open_scan(Item(project.images, name))), known)
        for name, image_signature in zip(known, signatures, strict=True):
            (self._test_signatures if name in tested else self._signatures).add(image_signature)
        self._per_patient = Counter[str]()
        self._unread: list[str] = []
        self.passed_over = Counter[str]()

    def _frames(self, item: Item, rng: np.random.Generator) -> list[ScoredFrame]:
        scan = open_scan(item)
        if scan.kind == "volume":
            raise InputError("labelling tools take still images, not volumes")
        patient = self._patients.of(item, scan)
        if patient in self._test_patients:
            return []
        height, width = scan.geometry.shape
        frames = scan.frames(self._project.about.inputs.stride)
        numbered = ((frame.index if scan.kind == "clip" else None, frame) for frame in frames)
        fresh = ((index, frame) for index, frame in numbered if (item.name, index) not in self._taken)
        scored = []
        for index, frame in heapq.nsmallest(
            _FRAMES_TRIED * self._settings.per_clip, fresh, lambda _: rng.random()
        ):
            pixels = frame.load()
            structure = signature(pixels)
            shapes, features = self._annotator(pixels, scan.geometry) if self._annotator else ([], structure)
            kept = tuple(shape for shape in shapes if (shape.score or 0) >= self._min_score)
            proposal = Labelled("", width, height, kept, "model", item.name, index)
            scored.append(ScoredFrame(proposal, structure, features, patient))
        return scored

    def _candidates(self) -> Iterator[ScoredFrame]:
        """In random order. Only those that are asked for are read."""

        def read(job: tuple[Item, np.random.Generator]) -> list[ScoredFrame]:
            item, rng = job
            try:
                return self._frames(item, rng)
            except InputError as error:
                if not isinstance(error, NoImageError):
                    self._unread.append(f"{item.name} ({error})")
                return []

        items = [item for item in self._project.archive if (item.name, None) not in self._taken]
        jobs = ((items[index], self._rng.spawn(1)[0]) for index in self._rng.permutation(len(items)))
        threads = self._annotator.workers if self._annotator else None
        return itertools.chain.from_iterable(ordered_map(read, jobs, threads))

    def _is_repeat(self, candidate: ScoredFrame) -> bool:
        if self._test_signatures.has_near_duplicate(candidate.signature):
            return True
        return not self._settings.near_duplicates and self._signatures.has_near_duplicate(candidate.signature)

    def _admits(self, candidate: ScoredFrame) -> bool:
        if self._per_patient[candidate.patient] >= self._settings.per_clip:
            self.passed_over["more frames of one clip or patient"] += 1
            return False
        if self._is_repeat(candidate):
            self.passed_over["near-duplicates"] += 1
            return False
        self._per_patient[candidate.patient] += 1
        self._signatures.add(candidate.signature)
        return True

    def _doubtful_and_unlike(
        self, candidates: Iterable[ScoredFrame], progress: Progress
    ) -> Iterator[ScoredFrame]:
        """Each has the highest doubt times distance from the nearest of those taken before it."""
        most = self._settings.size * self._settings.candidates
        pool: list[ScoredFrame] = []
        for candidate in itertools.islice(candidates, most):
            pool.append(candidate)
            progress("weighing", len(pool), most)
        progress("weighing", most, most)
        if not pool:
            return
        vectors = np.stack([candidate.features for candidate in pool])
        vectors = (vectors - vectors.mean(0)) / vectors.std(0).clip(1e-6)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-6)
        doubt = np.array([1.001 - candidate.proposal.quality for candidate in pool])
        distance = np.full(len(pool), 2.0)
        for _ in pool:
            best = int((doubt * distance).argmax())
            if self._admits(pool[best]):
                yield pool[best]
                distance = np.minimum(distance, (1 - vectors @ vectors[best]).clip(0))
            distance[best] = -1

    def choose(self, progress: Progress) -> list[ScoredFrame]:
        candidates = self._candidates()
        size = self._settings.size
        chosen: list[ScoredFrame] = []
        order: Iterator[ScoredFrame] = filter(self._admits, candidates)
        if self._settings.select == "uncertainty":  # If the weighed ones run out, the rest follow at random.
            order = itertools.chain(self._doubtful_and_unlike(candidates, progress), order)
        for candidate in itertools.islice(order, size):
            chosen.append(candidate)
            progress("choosing", len(chosen), size)
        progress("choosing", size, size)
        if self._unread:
            log.warning("%d input(s) could not be used: %s.", len(self._unread), some(self._unread, 3))
        return chosen
