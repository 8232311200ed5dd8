"""What a run is asked to do, and doing it in this process."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

from uctk.io.layout import Layout
from uctk.io.modelfile import ModelFile
from uctk.parallel import Timer
from uctk.predict import Model
from uctk.records import Item
from uctk.score.journal import Result
from uctk.score.scorer import Scorer
from uctk.settings import (
    GroupSettings,
    InputSettings,
    OutputSettings,
    ReviewSettings,
    RuntimeSettings,
)
from uctk.spec import Shortcut


@dataclass(frozen=True)
class Job:
    """All that decides a run's results. Ray sends it to its actors."""

    file: ModelFile
    layout: Layout
    labelled: bool
    runtime: RuntimeSettings = RuntimeSettings()
    inputs: InputSettings = InputSettings()
    outputs: OutputSettings = OutputSettings()
    review: ReviewSettings = ReviewSettings()
    groups: GroupSettings = GroupSettings()
    shortcut: Shortcut | None = None

    def model(self, concurrent: bool, threads: int | None = None) -> Model:
        return Model(
            self.file,
            self.runtime,
            concurrent=concurrent,
            threads=threads,
            review=self.review,
            shortcut=self.shortcut,
        )

    def scorer(self, model: Model) -> Scorer:
        return Scorer(model, self.layout, self.inputs, self.outputs, self.labelled)


@dataclass
class Effort:
    """What did the work and how long it took."""

    runtimes: list[dict[str, str]] = field(default_factory=list)
    timer: Timer = field(default_factory=Timer)

    def include(self, runtime: dict[str, str], seconds: dict[str, float]) -> None:
        if runtime not in self.runtimes:
            self.runtimes.append(runtime)
        for stage, spent in seconds.items():
            self.timer.add(stage, spent)


Executor = Callable[[Job, Model, Sequence[Item], Effort], Generator[Result, None, None]]


def score_here(
    job: Job, model: Model, items: Sequence[Item], effort: Effort
) -> Generator[Result, None, None]:
    with effort.timer("compile"):
        batcher, scorer = model.start(), job.scorer(model)
    runtime = {
        "backend": model.runtime.backend,
        "device": model.runtime.device,
        "version": model.runtime.version,
    }
    effort.include(runtime, {})
    batcher.timer = scorer.timer
    yield from scorer.score(items)
    effort.include(runtime, scorer.timer.seconds)
