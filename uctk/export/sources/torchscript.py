"""TorchScript. Python sees no call inside it, so the operators that it runs are recorded as a graph."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from uctk.core.errors import UctkError, first_line
from uctk.export.sources.base import Dropout, Size
from uctk.export.sources.module import ModulePass, ModuleSource, OnePass

_CONVOLUTION_ARGUMENTS = 9


class TorchScriptSource(ModuleSource):
    @torch.no_grad()
    def one_pass(self, size: Size, head: str, dropout: Dropout) -> OnePass:
        example = torch.zeros(1, self.channels, *size)
        try:
            # Both settings keep its dropout calls, which do nothing in eval mode.
            with torch.jit.optimized_execution(False):
                recorded = make_fx(lambda image: self.module(image), pre_dispatch=True)(example)
        except RuntimeError as error:
            raise UctkError(
                f"{self.name} cannot be traced: {first_line(error)}. Export its state dict with --network."
            ) from error
        for node in recorded.graph.find_nodes(op="call_function", target=torch.ops.aten._convolution.default):
            # torch.jit.trace records this private form, which only adds cuDNN's switches.
            node.target = torch.ops.aten.convolution.default
            node.args = node.args[:_CONVOLUTION_ARGUMENTS]
        recorded.recompile()
        return ModulePass(recorded, recorded, head, dropout, example)
