"""Runs a uctk model with onnxruntime, numpy and OpenCV alone.

python plain_onnxruntime.py MODEL.onnx IMAGE MASK.png
"""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before onnxruntime loads

import cv2
import numpy as np
import onnxruntime


def main(model: str, image_path: str, mask_path: str) -> None:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    spec = json.loads(session.get_modelmeta().custom_metadata_map["uctk"])
    steps = spec.get("preprocessing", {})
    if any(value not in ("area", "none", "fixed", 0, []) for value in steps.values()) or any(
        member.get("input") for member in spec["members"]
    ):
        sys.exit("This example resizes by area and does nothing else. See the spec's `preprocessing`.")

    colour = cv2.IMREAD_COLOR_RGB if spec["channels"] == 3 else cv2.IMREAD_GRAYSCALE
    image = cv2.imdecode(np.fromfile(image_path, np.uint8), colour)
    small = cv2.resize(image, spec["size"][::-1], interpolation=cv2.INTER_AREA)
    inputs = {"image": np.atleast_3d(small).transpose(2, 0, 1)[None].copy()}
    if spec["dropout_width"]:
        draws = np.random.RandomState(spec["seed"]).random_sample((spec["passes"], spec["dropout_width"]))
        layers = spec.get("dropout_layers") or [{"width": spec["dropout_width"], "rate": spec["dropout"]}]
        rates = np.concatenate([np.full(layer["width"], layer["rate"]) for layer in layers])
        inputs["dropout"] = ((draws >= rates) / (1 - rates)).astype(np.float32)

    probabilities, entropy = session.run(["probabilities", "entropy"], inputs)
    labels = np.argmax([cv2.resize(p, image.shape[1::-1]) for p in probabilities[0]], axis=0)
    cv2.imencode(".png", labels.astype(np.uint8))[1].tofile(mask_path)
    print(f"image_entropy {entropy.mean():.6f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
