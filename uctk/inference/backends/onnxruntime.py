"""ONNX Runtime on the CPU or on CUDA, by the same calls."""

from functools import partial
from typing import Any

from uctk.core.errors import UctkError, first_line, require
from uctk.core.records import Array
from uctk.inference.backends.gpu import extra_for
from uctk.inference.backends.session import GPU_STREAMS, Runtime, SessionConfig, Stream

_CUDA = "CUDAExecutionProvider"


def _load(device: str) -> Any:
    extra = extra_for("onnxruntime") if device == "cuda" else "onnxruntime"
    return require("onnxruntime", extra, "The onnxruntime backend")


def _cuda_remedy() -> str:
    return (
        f"Uninstall both onnxruntime and onnxruntime-gpu, run pip install '.[{extra_for('onnxruntime')}]', "
        "and check the driver with `uctk doctor`."
    )


def open_session(graph: bytes, config: SessionConfig, device: str) -> Any:
    ort = _load(device)
    options = ort.SessionOptions()
    options.log_severity_level = 4  # Its errors reach us as exceptions too.
    options.intra_op_num_threads = config.threads or 0
    options.add_session_config_entry("session.intra_op.allow_spinning", "0" if config.concurrent else "1")
    options.add_free_dimension_override_by_name("images", config.batch)
    options.add_free_dimension_override_by_name("passes", config.draws)
    providers: list[Any] = ["CPUExecutionProvider"]
    if device == "cuda":
        if _CUDA not in ort.get_available_providers():
            raise UctkError(f"This build of ONNX Runtime has no CUDA. {_cuda_remedy()}")
        ort.preload_dlls()
        providers.insert(0, (_CUDA, {"use_tf32": 0}))
    try:
        session = ort.InferenceSession(graph, options, providers, enable_fallback=0)
    except Exception as error:  # Its exceptions share no base class.
        raise UctkError(f"ONNX Runtime cannot load the model on {device}: {first_line(error)}") from error
    if device == "cuda" and session.get_providers()[0] != _CUDA:
        raise UctkError(f"CUDA was asked for, but ONNX Runtime could use only the CPU. {_cuda_remedy()}")
    return session


def _run(session: Any, config: SessionConfig, images: Array) -> dict[str, Array]:
    """`run` copies and waits with the GIL released. IOBinding's copies and waits hold it."""
    results = session.run(config.outputs, config.feed(images))
    return {name: values[: len(images)] for name, values in zip(config.outputs, results, strict=True)}


def open_runtime(config: SessionConfig, device: str = "cpu") -> Runtime:
    stream: Stream = partial(_run, open_session(config.graph(), config, device), config)
    stream_count = GPU_STREAMS if device == "cuda" and config.concurrent else 1
    return Runtime("onnxruntime", device, _load(device).__version__, [stream] * stream_count)
