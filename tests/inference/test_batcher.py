import random
import threading
import time

import numpy as np
import pytest

import uctk
from uctk.core.parallel import ordered_map
from uctk.inference.backends.session import OUTPUTS, Runtime
from uctk.inference.model import Batcher


def echo(sizes, offset=0, streams=2):
    """A runtime that gives back its input, plus an offset, and records the size of each batch."""

    def stream(images):
        sizes.append(len(images))
        if (images < 0).any():
            raise uctk.UctkError("broken")
        return dict.fromkeys(OUTPUTS, images + offset)

    return Runtime("", "", "", [stream] * streams)


def test_threads_get_their_own_results_and_errors():
    sizes = []
    batcher = Batcher([echo(sizes)], batch=4)
    results = ordered_map(lambda n: batcher(np.full(1, n)).entropy[0], range(200), threads=12)
    assert list(results) == list(range(200)) and sum(sizes) == 200 and max(sizes) <= 4
    for _ in range(3):
        with pytest.raises(uctk.UctkError, match="broken"):
            batcher(np.full(1, -1))


def test_a_batch_waits_for_the_images_on_their_way_and_for_no_others():
    sizes = []
    batcher, all_started = Batcher([echo(sizes)], batch=8), threading.Barrier(20)

    def work(n):
        with batcher.expecting():
            all_started.wait()
            time.sleep(n / 1000)
            if n:  # The first turns out to be unreadable.
                batcher(np.full(1, n))

    list(ordered_map(work, range(20), threads=20))
    assert sizes == [8, 8, 3]
    assert (batcher.usage.images, batcher.usage.slots) == (19, 24)
    assert batcher(np.full(1, 7)).entropy[0] == 7 and sizes[-1] == 1


@pytest.mark.parametrize("seed", range(8))
def test_no_mix_of_stages_failures_and_threads_loses_an_image(seed):
    rng = random.Random(seed)
    first, second = [], []
    streams = rng.randint(1, 3)
    batcher = Batcher([echo(first, 0, streams), echo(second, 1000, streams)], batch=rng.randint(1, 8))
    stages = rng.choices([0, 1, 2], [1, 6, 2], k=300)

    def work(n):
        with batcher.expecting():
            return [batcher(np.full(1, n), stage).entropy[0] for stage in range(stages[n])]

    results = list(ordered_map(work, range(300), threads=rng.randint(1, 30)))
    assert results == [[n, n + 1000][:count] for n, count in enumerate(stages)]
    assert (sum(first), sum(second)) == (300 - stages.count(0), stages.count(2))
