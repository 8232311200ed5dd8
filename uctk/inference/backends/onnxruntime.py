"""ONNX Runtime on the CPU or on CUDA. Both go through IOBinding, so the CPU tests the CUDA path."""

from typing import Any

from uctk.core.errors import UctkError, first_line, require
from uctk.core.records import Array, UInt8Array
from uctk.inference.backends.session import GPU_STREAMS, Runtime, SessionConfig

_CUDA = "CUDAExecutionProvider"
CUDA_REMEDY = (
    "Uninstall both onnxruntime and onnxruntime-gpu, run pip install '.[gpu]', and check the "
    "driver with `uctk doctor`."
)


class BoundStream:
    """Inputs stay on the device. The dropout masks are copied there once."""

    def __init__(self, ort: Any, session: Any, config: SessionConfig, device: str) -> None:
        self._session, self._config = session, config
        self._binding = session.io_binding()
        self._inputs = {
            name: ort.OrtValue.ortvalue_from_numpy(values, device, 0)
            for name, values in config.blank().items()
        }
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for name in config.outputs:
            self._binding.bind_output(name, device, 0)

    def __call__(self, images: UInt8Array) -> dict[str, Array]:
        self._inputs["image"].update_inplace(self._config.feed(images)["image"])
        self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        # On the CPU these arrays are views of buffers that the next call fills again.
        results = zip(self._config.outputs, self._binding.copy_outputs_to_cpu(), strict=True)
        return {name: values[: len(images)].copy() for name, values in results}


def open_session(graph: bytes, config: SessionConfig, device: str) -> Any:
    ort = require("onnxruntime", "gpu" if device == "cuda" else "onnxruntime", "The onnxruntime backend")
    options = ort.SessionOptions()
    options.log_severity_level = 4  # Its errors reach us as exceptions too.
    options.intra_op_num_threads = config.threads or 0
    options.add_session_config_entry("session.intra_op.allow_spinning", "0" if config.concurrent else "1")
    options.add_free_dimension_override_by_name("images", config.batch)
    options.add_free_dimension_override_by_name("passes", config.draws)
    providers: list[Any] = ["CPUExecutionProvider"]
    if device == "cuda":
        if _CUDA not in ort.get_available_providers():
            raise UctkError(f"This build of ONNX Runtime has no CUDA. {CUDA_REMEDY}")
        ort.preload_dlls()
        providers.insert(0, (_CUDA, {"use_tf32": 0}))
    try:
        session = ort.InferenceSession(graph, options, providers, enable_fallback=0)
    except Exception as error:  # Its exceptions share no base class.
        raise UctkError(f"ONNX Runtime cannot load the model on {device}: {first_line(error)}") from error
    if device == "cuda" and session.get_providers()[0] != _CUDA:
        raise UctkError(f"CUDA was asked for, but ONNX Runtime could use only the CPU. {CUDA_REMEDY}")
    return session


def open_runtime(config: SessionConfig, device: str = "cpu") -> Runtime:
    session = open_session(config.graph(), config, device)
    ort = require("onnxruntime", "onnxruntime", "The onnxruntime backend")
    streams = GPU_STREAMS if device == "cuda" and config.concurrent else 1
    return Runtime(
        "onnxruntime",
        device,
        ort.__version__,
        [BoundStream(ort, session, config, device) for _ in range(streams)],
    )
