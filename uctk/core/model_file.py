"""The model file: one ONNX graph with its spec in the metadata."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from uctk.core.errors import UctkError
from uctk.core.files import PathLike, atomic
from uctk.core.spec import Spec

BUNDLED = Path(__file__).parents[1] / "models" / "breast-lesion.onnx"
_SPEC_KEY = "uctk"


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
                f"{path} is not an ONNX file, or is cut short. A checkpoint needs `uctk export` first."
            ) from error
        metadata = {entry.key: entry.value for entry in proto.metadata_props}
        if _SPEC_KEY not in metadata:
            raise UctkError(f"{path} is not a uctk model. Make one with `uctk export`.")
        return ModelFile(proto, Spec.from_json(metadata[_SPEC_KEY], path))

    @property
    def is_detector(self) -> bool:
        """Whether it is a labelling project's YOLO, which gives boxes and no masks."""
        return self.spec.members[0].arch == "yolo"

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
        return hashlib.sha256((self.graph_hash + self.spec.to_json()).encode()).hexdigest()

    def write(self, path: Path) -> None:
        onnx.helper.set_model_props(self.proto, {_SPEC_KEY: self.spec.to_json()})
        with atomic(path, durable=True) as partial:
            partial.write_bytes(self.proto.SerializeToString())
