"""Lets any number of threads share a runtime. Images that wait together run as one batch."""

import threading
from collections import deque
from concurrent.futures import Future

import numpy as np

from uctk.core.parallel import Timer
from uctk.core.records import ModelOutputs, UInt8Array
from uctk.inference.backends.session import Runtime, Stream


class Batcher:
    """It has no threads of its own: a caller that finds a free lane runs whatever is waiting."""

    def __init__(self, runtime: Runtime, batch: int) -> None:
        self._free, self._batch = list(runtime.streams), batch
        self._waiting: deque[tuple[UInt8Array, Future[ModelOutputs]]] = deque()
        self._change = threading.Condition()
        self.timer = Timer()

    def _run(self, stream: Stream, taken: list[tuple[UInt8Array, Future[ModelOutputs]]]) -> None:
        try:
            with self.timer("inference"):
                results = stream(np.stack([image for image, _ in taken]))
            for index, (_, future) in enumerate(taken):
                future.set_result(ModelOutputs(**{name: values[index] for name, values in results.items()}))
        except BaseException as error:
            for _, future in taken:
                if not future.done():
                    future.set_exception(error)
        finally:
            with self._change:
                self._free.append(stream)
                self._change.notify_all()

    def __call__(self, image: UInt8Array) -> ModelOutputs:
        future: Future[ModelOutputs] = Future()
        self._waiting.append((image, future))
        while True:
            with self._change:
                self._change.wait_for(lambda: future.done() or (self._free and self._waiting))
                if future.done():
                    return future.result()
                stream = self._free.pop()
                taken = [self._waiting.popleft() for _ in range(min(self._batch, len(self._waiting)))]
            self._run(stream, taken)
