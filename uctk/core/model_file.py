"""The model file: one ONNX graph with its spec in the metadata."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from uctk.core.errors import UctkError
from uctk.core.files import PathLike, atomic
from uctk.core.spec import Spec
from uctk.core.split import find_split

BUNDLED = Path(__file__).parents[1] / "models" / "breast-lesion.onnx"
_SPEC_KEY = "uctk"
_CHECKSUM_KEY = "uctk.sha256"
_BATCHNORM_KEY = "uctk.batchnorm"


def _metadata(proto: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props}


@dataclass
class ModelFile:
    proto: onnx.ModelProto
    spec: Spec

    @staticmethod
    def read(path: PathLike | None) -> "ModelFile":
        """Read a model, or the bundled one."""
        path = BUNDLED if path is None else Path(path)
        if not path.is_file():
            raise UctkError(f"The model {path} does not exist or is not a file.")
        try:
            proto = onnx.load_model_from_string(path.read_bytes())
        except DecodeError as error:
            raise UctkError(
                f"{path} is not an ONNX file, or is damaged or cut short. "
                "A checkpoint needs `uctk export` first."
            ) from error
        metadata = _metadata(proto)
        if _SPEC_KEY not in metadata:
            raise UctkError(f"{path} is not a uctk model. Make one with `uctk export`.")
        file = ModelFile(proto, Spec.from_json(metadata[_SPEC_KEY], path))
        if not file._is_intact(metadata):
            remedy = "Reinstall uctk." if path == BUNDLED else "Copy it again, or export it again."
            raise UctkError(f"The model {path} is damaged: it does not match the hash stored in it. {remedy}")
        return file

    def _is_intact(self, metadata: dict[str, str]) -> bool:
        if _CHECKSUM_KEY in metadata or json.loads(metadata[_SPEC_KEY])["format_version"] > 1:
            return metadata.get(_CHECKSUM_KEY) == self._checksum(metadata[_SPEC_KEY])
        # Version 1 has no checksum, but a calibration names the graph that it was made for.
        return self.spec.calibration is None or self.spec.calibration.graph_hash == self.graph_hash

    def _checksum(self, spec_json: str) -> str:
        """Of the weights, the nodes and the spec, and of the names and shapes that join them."""
        graph = self.proto.graph
        tensors = [(tensor.name, tensor.data_type, list(tensor.dims)) for tensor in graph.initializer]
        ends = [value.SerializeToString(deterministic=True) for value in (*graph.input, *graph.output)]
        content = repr((self.graph_hash, spec_json, tensors, ends)) + self.batchnorm
        return hashlib.sha256(content.encode()).hexdigest()

    @property
    def batchnorm(self) -> str:
        """The BatchNorm layers that export folded away, as `nn.unfold` needs them to train on."""
        return _metadata(self.proto).get(_BATCHNORM_KEY, "")

    def keep_batchnorm(self, record: str) -> None:
        onnx.helper.set_model_props(self.proto, _metadata(self.proto) | {_BATCHNORM_KEY: record})

    @property
    def training_images(self) -> bytes:
        """Users' copies of the first bundled model hold no hashes. Those lie beside today's model."""
        beside = BUNDLED.with_name(f"{self.graph_hash[:16]}.hashes")
        return self.spec.training_images or (beside.read_bytes() if beside.exists() else b"")

    @property
    def is_detector(self) -> bool:
        """Whether it is a labelling project's YOLO, which gives boxes and no masks."""
        return self.spec.members[0].arch == "yolo"

    @property
    def shared_tensors(self) -> tuple[str, ...]:
        """Those from which all passes can go on. Version 1 did not record them."""
        return self.spec.split.shared if self.spec.split else find_split(self.proto.graph)

    @cached_property
    def graph_hash(self) -> str:
        """Changes with the weights and the precision, and not with the metadata."""
        digest = hashlib.sha256()
        for tensor in self.proto.graph.initializer:
            digest.update(tensor.raw_data)
        for node in self.proto.graph.node:
            digest.update(node.SerializeToString(deterministic=True))
        return digest.hexdigest()

    @cached_property
    def hash(self) -> str:
        """Changes with anything that changes results."""
        # The spec counts as it was stored, so that fields added to Spec since leave the hash alone.
        text = _metadata(self.proto).get(_SPEC_KEY)
        if text is None or Spec.from_json(text, "The model") != self.spec:
            text = self.spec.to_json()
        return hashlib.sha256((self.graph_hash + text).encode()).hexdigest()

    def write(self, path: Path) -> None:
        text = self.spec.to_json()
        metadata = {_SPEC_KEY: text, _CHECKSUM_KEY: self._checksum(text), _BATCHNORM_KEY: self.batchnorm}
        onnx.helper.set_model_props(self.proto, {key: value for key, value in metadata.items() if value})
        with atomic(path, durable=True) as partial:
            partial.write_bytes(self.proto.SerializeToString())
