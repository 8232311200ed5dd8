import itertools
import threading

import pytest

from uctk.core.parallel import live_map


def test_a_result_comes_before_a_live_source_gives_more():
    answered = threading.Semaphore(0)

    def camera():
        for frame in range(5):
            yield frame
            assert answered.acquire(timeout=30), "a result was held back"

    results = []
    for result in live_map(lambda frame: -frame, camera(), 4):
        results.append(result)
        answered.release()
    assert results == [0, -1, -2, -3, -4]


def test_an_endless_source_is_read_only_a_little_ahead():
    source = itertools.count()
    results = live_map(str, source, 2)
    assert list(itertools.islice(results, 10)) == list(map(str, range(10)))
    results.close()
    assert next(source) <= 10 + 2 * 2 + 2


def test_the_sources_error_follows_its_results():
    def failing():
        yield 1
        raise OSError("unplugged")

    results = live_map(str, failing(), 2)
    assert next(results) == "1"
    with pytest.raises(OSError, match="unplugged"):
        next(results)
