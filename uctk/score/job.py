"""What a run is asked to do, and doing it in this process."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

from uctk.core.model_file import ModelFile
from uctk.core.parallel import Timer
from uctk.core.spec import EarlyExit
from uctk.data.datasets.item import Item
from uctk.inference.model import Model
from uctk.score.journal import Result
from uctk.score.layout import Layout
from uctk.score.scorer import Scorer
from uctk.settings import GroupSettings, InputSettings, OutputSettings, ReviewSettings, RuntimeSettings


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
    early_exit: EarlyExit | None = None

    def model(self, concurrent: bool, threads: int | None = None) -> Model:
        return Model(
            self.file,
            self.runtime,
            concurrent=concurrent,
            threads=threads,
            review=self.review,
            early_exit=self.early_exit,
        )

    def scorer(self, model: Model) -> Scorer:
        return Scorer(model, self.layout, self.inputs, self.outputs, self.labelled)


@dataclass
class RunStats:
    """What did the work and how long it took."""

    runtimes: list[dict[str, str]] = field(default_factory=list)
    timer: Timer = field(default_factory=Timer)

    def include(self, runtime: dict[str, str], seconds: dict[str, float]) -> None:
        if runtime not in self.runtimes:
            self.runtimes.append(runtime)
        for stage, spent in seconds.items():
            self.timer.add(stage, spent)


Executor = Callable[[Job, Model, Sequence[Item], RunStats], Generator[Result, None, None]]


def score_here(
    job: Job, model: Model, items: Sequence[Item], stats: RunStats
) -> Generator[Result, None, None]:
    with stats.timer("compile"):
        batcher, scorer = model.start(), job.scorer(model)
    runtime = {
        "backend": model.runtime.backend,
        "device": model.runtime.device,
        "version": model.runtime.version,
    }
    stats.include(runtime, {})
    batcher.timer = scorer.timer
    yield from scorer.score(items)
    stats.include(runtime, scorer.timer.seconds)
