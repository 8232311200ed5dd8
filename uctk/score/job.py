"""What a run is asked to do."""

from dataclasses import dataclass
from pathlib import Path

from uctk.core.model_file import ModelFile
from uctk.core.spec import EarlyExit
from uctk.inference.model import Model
from uctk.settings import GroupSettings, InputSettings, OutputSettings, ReviewSettings, RuntimeSettings


@dataclass(frozen=True)
class Job:
    """All that decides a run's results. Ray sends it to its actors."""

    file: ModelFile
    output: Path
    labelled: bool
    runtime: RuntimeSettings = RuntimeSettings()
    inputs: InputSettings = InputSettings()
    outputs: OutputSettings = OutputSettings()
    review: ReviewSettings = ReviewSettings()
    groups: GroupSettings = GroupSettings()
    early_exit: EarlyExit | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.output, Path):  # TEMPORARY
            object.__setattr__(self, "output", self.output.root)  # type: ignore[unreachable]

    @property
    def model_hash(self) -> str:
        return self.file.hash

    @property
    def classes(self) -> tuple[str, ...]:
        return self.file.spec.classes

    def model(self, concurrent: bool, threads: int | None = None) -> Model:
        return Model(
            self.file,
            self.runtime,
            concurrent=concurrent,
            threads=threads,
            review=self.review,
            early_exit=self.early_exit,
        )
