import os
import secrets
import signal
import tempfile

import pytest

import uctk
from tests.support import outputs, small_phantom, write_phantoms, write_video


@pytest.fixture
def cluster(monkeypatch):
    """A real cluster on loopback, apart from the driver that joins it."""
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp") as short:  # Socket paths have a length limit.
        for name, value in {
            "RAY_TMPDIR": short,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
        }.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray's switch for staying on loopback
        pytest.importorskip("ray")
        from ray.cluster_utils import Cluster

        # Even with the dashboard and usage reports off, this process asks cloud metadata addresses.
        monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        started = Cluster(
            True, head_node_args={"num_cpus": 2, "include_dashboard": False, "node_ip_address": "127.0.0.1"}
        )
        yield started.address
        started.shutdown()


def test_uctk_never_starts_a_cluster_itself(model, phantoms, tmp_path):
    with pytest.raises(uctk.UctkError, match="already running"):
        uctk.score_folder(phantoms, tmp_path, model, ray="local")


def test_ray_gives_the_local_results_even_if_a_worker_dies(cluster, model, tmp_path):
    import ray

    write_phantoms(tmp_path / "in", range(240))
    write_video(tmp_path / "in/clip.avi", [small_phantom(seed)[0] for seed in range(4)])
    (tmp_path / "in/broken.png").write_bytes(b"no")
    killed = []

    def kill_a_worker(step, done, total):
        if not killed:
            actors = ray._private.state.actors().values()
            killed.append(
                next(a["Pid"] for a in actors if "MapWorker" in a["ActorClassName"] and a["State"] == "ALIVE")
            )
            os.kill(killed[0], signal.SIGKILL)

    uctk.evaluate_folder(tmp_path / "in", tmp_path / "ray", model, ray=cluster, progress=kill_a_worker)
    uctk.evaluate_folder(tmp_path / "in", tmp_path / "local", model)
    assert killed and outputs(tmp_path / "ray") == outputs(tmp_path / "local")
