"""A damaged model is refused, and a released one keeps its hash."""

import hashlib
import os
import subprocess

import onnx
import pytest

import uctk
from uctk.core.model_file import BUNDLED, ModelFile
from uctk.data.simulate import phantom
from uctk.inference.backends.choose import open_backend
from uctk.inference.backends.session import SessionConfig


@pytest.mark.parametrize("which", ["new", "bundled"])
@pytest.mark.parametrize("share", [0.01, 0.3, 0.6, 0.9])
def test_a_zeroed_stretch_of_a_model_is_noticed(multiclass, tmp_path, which, share):
    data = bytearray((multiclass if which == "new" else BUNDLED).read_bytes())
    start = int(len(data) * share)
    data[start : start + 16384] = bytes(16384)
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(uctk.UctkError, match=r"m\.onnx .*damaged"):
        ModelFile.read(tmp_path / "m.onnx")


def test_a_changed_spec_or_a_lost_checksum_is_noticed(multiclass, tmp_path):
    data = multiclass.read_bytes()
    for before, after in ((b'"seed":0', b'"seed":1'), (b"uctk.sha256", b"uctk.sha255")):
        (tmp_path / "m.onnx").write_bytes(data.replace(before, after))
        with pytest.raises(uctk.UctkError, match="damaged"):
            ModelFile.read(tmp_path / "m.onnx")


def test_a_hash_is_that_of_the_spec_as_stored():
    file = ModelFile.read(None)
    stored = next(
        entry.value for entry in onnx.load(os.fspath(BUNDLED)).metadata_props if entry.key == "uctk"
    )
    assert file.hash == hashlib.sha256((file.graph_hash + stored).encode()).hexdigest()
    assert ModelFile(file.proto, file.spec.with_draws(3)).hash != file.hash


def test_a_copy_of_the_first_bundled_model_still_opens_and_knows_its_training_images(tmp_path):
    command = ["git", "-C", BUNDLED.parent, "show", "bc3cd8a:uctk/models/breast-lesion.onnx"]
    shown = subprocess.run(command, capture_output=True, check=False)
    if shown.returncode:
        pytest.skip("needs the repository's history")
    (tmp_path / "first.onnx").write_bytes(shown.stdout)
    first = ModelFile.read(tmp_path / "first.onnx")
    assert first.hash.startswith("b342134b30c2a5e9")
    assert len(first.training_images) == len(ModelFile.read(None).training_images) > 0
    image, truth = phantom(1)
    assert uctk.dice(uctk.load(tmp_path / "first.onnx", device="cpu").predict(image).mask, truth) > 0.85


def test_the_torch_backend_makes_up_no_weights(multiclass):
    file = ModelFile.read(multiclass)
    del file.proto.graph.initializer[:]
    with pytest.raises(uctk.UctkError, match="lacks its tensor"):
        open_backend(SessionConfig(file, 2), "torch", "cpu")
