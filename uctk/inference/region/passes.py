"""Runs one pass over the whole image, and the others on tiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from uctk.core.records import Array
from uctk.core.uncertainty import pool
from uctk.inference.backends.session import CORE_OUTPUTS, SessionConfig
from uctk.inference.region.chain import Chain, Link, find_chain
from uctk.inference.region.graphs import Cutter
from uctk.inference.region.links import Call, TiledLink, padded_maps
from uctk.inference.region.pooling import overturns, pool_region
from uctk.inference.region.tiles import Tiler, block_pixels, doubtful_blocks

Part = Callable[[Cutter], onnx.ModelProto]
"""Cuts one graph out of the model's. A backend that has it in its cache need not call this."""


@dataclass(frozen=True)
class RegionPlan:
    """The graphs that a backend compiles. Without an early exit, the first pass is the first draw."""

    config: SessionConfig
    chain: Chain
    tiler: Tiler

    @staticmethod
    def of(config: SessionConfig) -> "RegionPlan | None":
        """None where all passes must see the whole image."""
        chain = find_chain(config.model) if config.region and config.draws > 1 else None
        return RegionPlan(config, chain, Tiler(chain)) if chain else None

    @property
    def masks(self) -> tuple[Array, Array]:
        """The first pass's dropout masks, and those of the passes on tiles."""
        masks = self.config.dropout
        assert masks is not None
        return (np.ones_like(masks[:1]), masks) if self.config.can_exit else (masks[:1], masks[1:])

    @property
    def first_outputs(self) -> list[str]:
        return ["probabilities", *(name for name in self.config.outputs if name not in CORE_OUTPUTS)]

    @property
    def key(self) -> object:
        """What tells these graphs from others of the same model, shapes and outputs."""
        return self.chain.links, self.tiler.sizes, len(self.masks[1])

    def parts(self) -> list[Part]:
        """The first pass, what the others do before the chain, and a tile of each link."""
        links = self.chain.links
        first_masks, masks = self.masks
        image = {"image": (1, *self.config.model.spec.input_shape)}
        starts = {name: self.chain.shapes[name] for name in self.chain.starts}
        skips = [name for link in links for name in link.skips]

        def first(cutter: Cutter) -> onnx.ModelProto:
            return cutter.whole(image | {"dropout": first_masks.shape}, [*self.first_outputs, *starts], skips)

        def before_chain(cutter: Cutter) -> onnx.ModelProto:
            return cutter.whole(image | {"dropout": masks.shape} | starts, [], [links[0].source])

        def tile(link: Link, size: tuple[int, int]) -> Part:
            return lambda cutter: cutter.tile(link, len(masks), size)

        return [first, before_chain, *map(tile, links, self.tiler.sizes)]


class RegionStream:
    """A `Stream`, from one call of each of the plan's parts."""

    def __init__(self, plan: RegionPlan, calls: Sequence[Call]) -> None:
        self._plan = plan
        self._first, self._before_chain, *tile_calls = calls
        for call, masks in zip(calls, plan.masks, strict=False):
            call.inputs[1][:] = masks
        links = plan.chain.links
        self._maps = padded_maps(links, self._before_chain.outputs[0], tile_calls)
        given = self._first.outputs[len(plan.first_outputs) :]
        self._starts = given[: len(plan.chain.starts)]
        skips = iter(given[len(self._starts) :])
        self._links = [
            TiledLink(link, call, source, result, [next(skips) for _ in link.skips])
            for link, call, source, result in zip(links, tile_calls, self._maps, self._maps[1:], strict=False)
        ]

    def first_pass(self, image: Array) -> dict[str, Array]:
        self._first.inputs[0][:] = self._before_chain.inputs[0][:] = image
        self._first.run()
        given = zip(self._plan.first_outputs, self._first.outputs, strict=False)
        return {name: values[0].copy() for name, values in given}

    def _run_tiles(self, blocks: Array) -> None:
        for start, values in zip(self._before_chain.inputs[2:], self._starts, strict=True):
            start[:] = values
        self._before_chain.run()
        source, margin = self._maps[0]
        source[:, margin:-margin, margin:-margin] = self._before_chain.outputs[0]
        for link, tiles in zip(self._links, self._plan.tiler.tiles(blocks), strict=True):
            link.run(tiles)

    def all_passes(self, first: Array, blocks: Array) -> tuple[Array, Array]:
        """Goes on from the last `first_pass`. Gives (P, K, n) probabilities, and the blocks' n pixels."""
        pixels = block_pixels(blocks, first.shape[1:])
        self._run_tiles(blocks)
        result = self._maps[-1]
        passes, _, stored_width, channels = result.values.shape
        rows, columns = np.divmod(pixels, first.shape[2])
        stored = (rows + result.margin) * stored_width + columns + result.margin
        values = result.values.reshape(passes, -1, channels).take(stored, 1).swapaxes(1, 2)
        if channels == 1:
            values = np.concatenate([1 - values, values], 1)
        if self._plan.config.can_exit is None:
            values = np.concatenate([first.reshape(1, len(first), -1).take(pixels, 2), values])
        return values, pixels

    def _run(self, image: Array) -> dict[str, Array]:
        region, can_exit = self._plan.config.region, self._plan.config.can_exit
        assert region is not None
        results = self.first_pass(image)
        first = results["probabilities"]
        if can_exit and can_exit(first):
            return vars(pool([first])) | results
        blocks = doubtful_blocks(first, region.level)
        pooled = pool_region(first, *self.all_passes(first, blocks), region)
        if overturns(first, pooled.probabilities, region.level):  # Then the level is not safe here.
            pooled = pool_region(first, *self.all_passes(first, np.ones_like(blocks)), region)
        return results | {name: getattr(pooled, name) for name in CORE_OUTPUTS}

    def __call__(self, images: Array) -> dict[str, Array]:
        results = [self._run(image) for image in images]
        return {name: np.stack([each[name] for each in results]) for name in self._plan.config.outputs}
