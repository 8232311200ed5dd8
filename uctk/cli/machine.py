"""The commands about this computer: engine, bench and doctor."""

from pathlib import Path
from typing import Any

import click

from uctk.cli import options
from uctk.cli.console import Bar, say, say_table
from uctk.settings import BenchSettings, RuntimeSettings


@click.command()
@click.argument("model", required=False, type=options.PATH)
@click.option("--passes", type=int, help="Passes in all. Default: the model's own.")
@click.option("--batch-size", type=int, help="The largest batch. Default: what `score` uses.")
def engine(model: Path | None, passes: int | None, batch_size: int | None) -> None:
    """Build and check the TensorRT engine for this GPU, so that `score` finds it ready."""
    from uctk.core.model_file import ModelFile
    from uctk.inference.backends.engine import engine_path
    from uctk.inference.model import Model

    loaded = Model(
        ModelFile.read(model), RuntimeSettings(passes, "tensorrt", "cuda", batch_size), concurrent=True
    )
    loaded.start()
    say(f"The engine matches the CPU, and is cached as {engine_path(loaded.config)}")


@click.command(cls=options.Grouped, first=("model", "checkpoint", "images", "device", "json_file"))
@options.model
@click.option("--json", "json_file", type=options.PATH, help="Write the results here, and a plot beside it.")
@options.settings(settings=BenchSettings)
def bench(model: Path | None, json_file: Path | None, settings: BenchSettings) -> None:
    """Time uctk beside the usual ways of running dropout passes."""
    from uctk.core.files import write_json
    from uctk.core.output_file import check_output, output_file
    from uctk.tools.bench.figure import benchmark_figure
    from uctk.tools.bench.run import benchmark

    if json_file:
        check_output(json_file, ".json", "bench")
        check_output(json_file.with_suffix(".png"), ".png", "bench")

    def keep(results: dict[str, Any]) -> None:
        if json_file:
            with output_file(json_file, "bench"):
                write_json(json_file, results)

    results = benchmark(model, settings, Bar(), keep)
    machine = results["machine"]
    gpu = machine["gpu"] if results["device"] == "cuda" else None
    title = f"{gpu['name']}, driver {gpu['driver']}" if gpu else f"{machine['cores']} CPU cores"
    say(f"{results['model']['title']}; {title}")
    columns = {
        "name": "model only",
        "batch": "batch",
        "passes": "S",
        "p50_ms": "p50 ms",
        "p95_ms": "p95 ms",
        "p99_ms": "p99 ms",
    }
    speed = {"images_per_second": "images/s", "times_the_loop": "x loop"}
    tables = {
        "latency": columns | speed | ({"gpu_memory_mb": "GPU MB", "sm_clock_mhz": "MHz"} if gpu else {}),
        "folder": {"name": "whole folder", "batch": "images"} | speed,
    }
    for key, shown in tables.items():
        if results[key]:
            say_table(list(shown.values()), [[row[column] for column in shown] for row in results[key]])
    if skipped := results["skipped_for_time"]:
        say(f"{len(skipped)} setting(s) passed --time-limit.")
    if json_file:
        speeds = {
            f"{r['name']}, batch {r['batch']}, S={r['passes']}": r["images_per_second"]
            for r in results["latency"]
        }
        with output_file(json_file.with_suffix(".png"), "bench"):
            benchmark_figure(speeds, title, json_file.with_suffix(".png"))


@click.command()
def doctor() -> None:
    """Try each backend, and say how to fix those that fail."""
    from uctk.tools.doctor import diagnose, versions

    say(", ".join(f"{name} {version}" for name, version in versions().items()))
    for check in diagnose():
        say(f"{'ok' if check.ok else 'no'}  {check.subject}: {check.detail}")


COMMANDS = (engine, bench, doctor)
