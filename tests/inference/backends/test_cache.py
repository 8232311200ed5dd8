import os

import pytest

import uctk
from uctk.core.files import cache_folder
from uctk.inference.backends import cache, openvino


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UCTK_CACHE", str(tmp_path / "cache"))


def test_a_graph_is_compiled_once_and_a_bad_cache_costs_only_time(model, phantoms, tmp_path, monkeypatch):
    compile_graph, compiled = openvino.compile_graph, []
    monkeypatch.setattr(openvino, "compile_graph", lambda *given: compiled.append(1) or compile_graph(*given))

    def result(**options):
        return uctk.load(model, backend="openvino", **options).predict(phantoms / "p1.png").entropy.tobytes()

    first = result()
    assert result() == first and len(compiled) == 1
    assert result(passes=3) != first and len(compiled) == 2
    for path in cache_folder().glob("*.openvino"):
        data = bytearray(path.read_bytes())
        for start in range(len(data) // 10, len(data) // 2, 16384):  # among the weights
            data[start : start + 4096] = bytes(4096)
        path.write_bytes(data)
    assert result() == first
    monkeypatch.setenv("UCTK_CACHE", str(phantoms / "p1.png" / "not a folder"))
    assert result() == first and len(compiled) == 4


def test_the_longest_unused_files_go_and_others_stay(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 30)
    a, b, c = (f"{cache.key(number)}.x" for number in range(3))
    for age, name in enumerate([a, b, "mine.x"]):
        cache.write(name, bytes(10))
        os.utime(cache_folder() / name, (age, age))
    assert cache.read(a) == bytes(10)
    cache.write(c, bytes(10))
    assert {path.name for path in cache_folder().iterdir()} == {a, c, "mine.x"}
