"""How far an image lies from a model's reference images."""

from dataclasses import dataclass

import numpy as np

from uctk.core.calibration import OodReference
from uctk.core.records import Array, ModelOutputs

GRAPH_OUTPUT = {"mahalanobis": "features", "spectral": "gram"}
_DEAD_CHANNEL = 1e-4
_MOST_SIGNATURES = 2000
_MOST_AXES = 128


def descriptor(method: str, model_outputs: ModelOutputs) -> Array:
    """The vector that stands for a frame."""
    if method == "mahalanobis":
        assert model_outputs.features is not None
        return model_outputs.features
    assert model_outputs.gram is not None
    # The singular values of the map, pixels by channels, are the roots of its Gram matrix's eigenvalues.
    singular = np.sqrt(np.linalg.eigvalsh(model_outputs.gram.astype(np.float64)).clip(0))
    signature = np.log(singular.clip(_DEAD_CHANNEL * singular[-1] + 1e-12))
    return np.asarray(signature / np.linalg.norm(signature), np.float32)


@dataclass(frozen=True)
class OodDetector:
    method: str
    arrays: dict[str, Array]

    @staticmethod
    def fit(method: str, descriptors: Array) -> "OodDetector":
        if method == "spectral":
            return OodDetector(
                method, {"signatures": descriptors[:: -(-len(descriptors) // _MOST_SIGNATURES)]}
            )
        # A covariance of low rank plus noise (probabilistic PCA): there are more features than images.
        mean, spread = descriptors.mean(0), descriptors.std(0)
        scale = 1 / np.maximum(spread, 0.01 * np.median(spread) + 1e-12)
        _, singular, axes = np.linalg.svd((descriptors - mean) * scale, full_matrices=False)
        variance = singular**2 / len(descriptors)
        kept = min(_MOST_AXES, len(variance) // 2)
        noise = max(variance[kept:].sum() / (len(mean) - kept), 1e-6)
        shrink = np.sqrt(variance[:kept] / (variance[:kept] + noise))
        return OodDetector(method, {"mean": mean, "scale": scale, "axes": axes[:kept] * shrink[:, None]})

    def score(self, vector: Array) -> float:
        """Higher is stranger."""
        if self.method == "spectral":
            return float(
                np.linalg.norm(self.arrays["signatures"].reshape(-1, len(vector)) - vector, axis=1).min()
            )
        z = (vector - self.arrays["mean"]) * self.arrays["scale"]
        explained = np.einsum(
            "ij,j->i", self.arrays["axes"].reshape(-1, len(z)), z
        )  # BLAS would start threads.
        return float(np.sqrt(max(np.square(z).sum() - np.square(explained).sum(), 0) / len(z)))

    def store(self, threshold: float) -> OodReference:
        arrays = {name: values.astype("<f4").tobytes() for name, values in self.arrays.items()}
        return OodReference(self.method, threshold, arrays)  # type: ignore[arg-type]

    @staticmethod
    def stored(reference: OodReference) -> "OodDetector":
        return OodDetector(
            reference.method, {n: np.frombuffer(data, "<f4") for n, data in reference.arrays.items()}
        )
