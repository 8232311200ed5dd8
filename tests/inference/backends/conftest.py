from types import SimpleNamespace

import pytest


@pytest.fixture
def fake_gpu(monkeypatch, tmp_path):
    """The real run loop and cache, on the stand-ins."""
    pytest.importorskip("cuda.bindings")
    from tests.inference.backends.fake_gpu import Cudart, TensorRT, serialise
    from uctk.inference.backends import cuda, engine

    cudart, builds = Cudart(), []
    trt = TensorRT(cudart)

    def build(trt, config, timings):
        builds.append(timings)
        return serialise(engine.engine_graph(config.model), engine.profiles(config)), b"timings"

    monkeypatch.setenv("UCTK_CACHE", str(tmp_path / "engines"))
    monkeypatch.setattr(cuda, "require", lambda *_: cudart)
    monkeypatch.setattr(engine, "require", lambda *_: trt)
    monkeypatch.setattr(engine, "build_engine", build)
    return SimpleNamespace(cudart=cudart, trt=trt, builds=builds, cache=tmp_path / "engines")
