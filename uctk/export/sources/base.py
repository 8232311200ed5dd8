"""What the exporter needs of a network, whatever it came as."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import onnx_ir as ir

from uctk.core.errors import UctkError
from uctk.core.records import Array
from uctk.core.spec import Spec
from uctk.settings import ExportSettings
from uctk.settings.base import DEFAULT_DROPOUT

Size = tuple[int, int]


@dataclass(frozen=True)
class Dropout:
    """Where it is wanted."""

    sites: Literal["none", "auto", "own", "named", "bottleneck", "skips", "segnet"]
    """`auto` is the network's own layers, or the bottleneck if it has none."""
    rate: float | None = None
    """None leaves the network's own layers their rates."""
    names: tuple[str, ...] = ()

    @property
    def added_rate(self) -> float:
        return self.rate or DEFAULT_DROPOUT

    @property
    def uses_own_layers(self) -> bool:
        return self.sites in ("auto", "own")


@dataclass
class Traced:
    """One pass over one image, as its exporter left it."""

    model: ir.Model
    """Its inputs are the image and a mask for each site. Its outputs may go on as a `PlainGraph`'s do."""
    rates: list[float]
    run: Callable[[Array, Sequence[Array | None]], Array] | None = None
    """The network as it came, under such masks, where it can take them. None drops nothing."""


@dataclass
class Source(ABC):
    name: str
    """For messages."""
    arch: str
    channels: int
    encoder: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    size: Size | None = None
    """The input size that the file names."""
    statistics: dict[str, list[float]] = field(default_factory=dict)
    """The mean and std that the file names."""
    spec: Spec | None = None
    """Only what uctk trained has one."""
    sigmoid_outputs: bool = False
    """Whether the file says that each output channel is a label of its own."""
    provenance: dict[str, Any] = field(default_factory=dict)

    @abstractmethod
    def run(self, image: Array) -> dict[str, Array]:
        """All its outputs, without dropout, for a normalised (1, C, H, W) image."""

    @abstractmethod
    def trace(self, size: Size, head: str, dropout: Dropout) -> Traced:
        """With the output of this name. The exporter adds the bottleneck's dropout if this does not."""


def refuse_3d(name: str) -> UctkError:
    return UctkError(
        f"{name} is a 3D network, and uctk runs 2D ones. Score its saved outputs with --predictions."
    )


def arch_options(settings: ExportSettings) -> dict[str, Any]:
    try:
        return {**json.loads(settings.arch_options or "{}")}
    except (ValueError, TypeError) as error:
        raise UctkError(f"arch-options must be a JSON object: {error}") from error
