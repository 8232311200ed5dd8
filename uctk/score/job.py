"""What a run is asked to do."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from uctk.core.model_file import ModelFile
from uctk.core.spec import EarlyExit
from uctk.inference.frames import Predictor
from uctk.inference.model import Model
from uctk.inference.saved.predictor import SavedPredictions
from uctk.settings import GroupSettings, InputSettings, OutputSettings, ReviewSettings, RuntimeSettings


@dataclass(frozen=True)
class Job:
    """All that decides a run's results. Ray sends it to its actors."""

    source: ModelFile | SavedPredictions
    output: Path
    labelled: bool
    runtime: RuntimeSettings = RuntimeSettings()
    inputs: InputSettings = InputSettings()
    outputs: OutputSettings = OutputSettings()
    review: ReviewSettings = ReviewSettings()
    groups: GroupSettings = GroupSettings()
    early_exit: EarlyExit | None = None

    @property
    def model_hash(self) -> str:
        return self.source.hash

    @cached_property
    def classes(self) -> tuple[str, ...]:
        source = self.source
        return source.spec.classes if isinstance(source, ModelFile) else source.assessor.classes

    def predictor(self, concurrent: bool, threads: int | None = None) -> Predictor:
        if isinstance(self.source, SavedPredictions):
            return self.source
        return Model(
            self.source,
            self.runtime,
            concurrent=concurrent,
            threads=threads,
            review=self.review,
            early_exit=self.early_exit,
        )
