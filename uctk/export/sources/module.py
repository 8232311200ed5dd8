"""Any PyTorch module."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from uctk.core.errors import UctkError, first_line, some
from uctk.core.records import Array
from uctk.export.graph.plain import channel_mask_shape
from uctk.export.sources.base import Dropout, Size, Source, Traced, refuse_3d
from uctk.settings import ExportSettings
from uctk.settings.base import DEFAULT_SIZE

_aten = torch.ops.aten
_BY_ELEMENT = (
    functional.dropout,
    torch.dropout,
    torch.dropout_,
    _aten.dropout.default,
    _aten.dropout_.default,
)
_BY_CHANNEL = (
    *(functional.dropout1d, functional.dropout2d, functional.dropout3d),
    *(
        torch.feature_dropout,
        torch.feature_dropout_,
        _aten.feature_dropout.default,
        _aten.feature_dropout_.default,
    ),
)


class _DropoutCalls(TorchFunctionMode):
    """Hands each call of dropout to a function, whether a layer makes it or the network's own code."""

    def __init__(self, apply: Callable[[Tensor, float, bool], Tensor]) -> None:
        super().__init__()
        self._apply = apply

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        by_channel = any(func is known for known in _BY_CHANNEL)
        if not (by_channel or any(func is known for known in _BY_ELEMENT)):
            return func(*args, **kwargs)
        given = dict(zip(("input", "p"), args, strict=False)) | kwargs
        return self._apply(given["input"], given["p"], by_channel) if given["p"] else given["input"]


def named_outputs(result: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors of a tensor, tuple or dict, by their keys and positions."""
    if isinstance(result, Tensor):
        yield name or "0", result
    elif isinstance(result, Mapping | list | tuple):
        for key, value in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from named_outputs(value, f"{name}.{key}" if name else str(key))


class OnePass(nn.Module):
    """Takes an image and a mask for each dropout site, and gives outputs as a `PlainGraph` does."""

    def __init__(self) -> None:
        super().__init__()
        self.training = False  # Not by eval(), which a module from torch.export refuses.
        self.sites: list[tuple[tuple[int, ...], float]] = []
        """The shape of each mask, and its rate."""


class ModulePass(OnePass):
    def __init__(
        self, model: nn.Module, root: nn.Module, head: str, dropout: Dropout, example: Tensor
    ) -> None:
        super().__init__()
        self.model = model
        self._head = head
        self._dropout = dropout
        layers = dict(root.named_modules())
        if unknown := [name for name in dropout.names if name not in layers]:
            examples = some([name for name in layers if name and name.count(".") < 2], 8)
            raise UctkError(f"The network has no module {unknown[0]} for --dropout-at. It has {examples}.")
        self._layers = [layers[name] for name in dropout.names]

        def record(x: Tensor, rate: float, by_channel: bool) -> Tensor:
            shape = tuple(x.shape)
            self.sites.append((channel_mask_shape(shape) if by_channel else shape, dropout.rate or rate))
            return x

        with torch.no_grad():
            self._run(example, record)

    def _run(self, image: Tensor, apply: Callable[[Tensor, float, bool], Tensor]) -> Tensor:
        def after_layer(layer: nn.Module, given: Any, result: Any) -> Tensor:
            if not isinstance(result, Tensor):
                raise UctkError(
                    f"--dropout-at needs modules that give one tensor, and {type(layer).__name__} does not."
                )
            return apply(result, self._dropout.added_rate, True)

        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(layer.register_forward_hook(after_layer))
            stack.enter_context(_DropoutCalls(apply if self._dropout.uses_own_layers else lambda x, *_: x))
            return dict(named_outputs(self.model(image)))[self._head]

    def forward(self, image: Tensor, *masks: Tensor) -> tuple[Tensor]:
        remaining = iter(masks)
        return (self._run(image, lambda x, *_: x * next(remaining)),)


class ModuleSource(Source):
    module: nn.Module
    """In fp32 and in eval mode, on the CPU."""

    @classmethod
    def of(cls, name: str, module: nn.Module, settings: ExportSettings, **known: Any) -> "ModuleSource":
        if any(weight.ndim == 5 for weight in module.parameters()):
            raise refuse_3d(name)
        check_finite(name, module)
        known = {"arch": type(module).__name__, "channels": 0, **known}
        source = cls(name, **known)
        source.module = module
        source.channels = settings.channels or source.channels or source._find_channels(settings)
        return source

    def _find_channels(self, settings: ExportSettings) -> int:
        """Those of the first layer that the image meets are nearly always right."""
        stems = [weight.shape[1] for weight in self.module.parameters() if weight.ndim == 4]
        size = settings.size or (DEFAULT_SIZE,)
        failures = []
        for channels in dict.fromkeys([*stems[:1], 3, 1]):
            try:
                self.run(np.zeros((1, channels, size[0], size[-1]), np.float32))
            except UctkError as error:
                failures.append(error)
            else:
                return channels
        raise failures[0]

    def _module_for(self, size: Size) -> nn.Module:
        return self.module

    @torch.no_grad()
    def run(self, image: Array) -> dict[str, Array]:
        module = self._module_for((image.shape[2], image.shape[3]))
        try:
            with _DropoutCalls(lambda x, *_: x):
                outputs = dict(named_outputs(module(torch.tensor(image))))
        except Exception as error:  # It is the user's code.
            raise UctkError(
                f"{self.name} does not run on one image of shape {image.shape[1:]}: {first_line(error)}. "
                "Check --size and --channels."
            ) from error
        return {name: output.numpy(force=True) for name, output in outputs.items()}

    def one_pass(self, size: Size, head: str, dropout: Dropout) -> OnePass:
        example = torch.zeros(1, self.channels, *size)
        return ModulePass(self._module_for(size), self.module, head, dropout, example)

    def trace(self, size: Size, head: str, dropout: Dropout) -> Traced:
        from uctk.export.trace import trace

        one_pass = self.one_pass(size, head, dropout)
        ones = [torch.ones(shape) for shape, _ in one_pass.sites]

        @torch.no_grad()
        def run(image: Array, masks: Sequence[Array | None]) -> Array:
            given = [
                one if mask is None else torch.tensor(mask) for mask, one in zip(masks, ones, strict=True)
            ]
            return np.asarray(one_pass(torch.tensor(image), *given)[0])

        try:
            model = trace(one_pass, [torch.zeros(1, self.channels, *size), *ones])
        except UctkError as error:
            raise UctkError(f"{self.name}: {error}.") from error
        return Traced(model, [rate for _, rate in one_pass.sites], run)


def check_finite(name: str, module: nn.Module) -> None:
    if not all(torch.isfinite(weight).all() for weight in module.parameters()):
        raise UctkError(f"{name} has weights that are NaN or infinite.")
