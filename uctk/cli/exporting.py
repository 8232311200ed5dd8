"""The command that makes model files: export."""

from typing import Any

import click

from uctk.cli import options
from uctk.cli.console import say
from uctk.settings import ExportSettings


@click.command(cls=options.Grouped, first=("output", "encoder", "network", "match", "images"))
@click.argument("checkpoints", metavar="SOURCE...", nargs=-1, required=True, type=options.PATH)
@options.output("The ONNX file to write.")
@options.settings(settings=ExportSettings)
def export(**arguments: Any) -> None:
    """Turn a network, or several as an ensemble, into one checked model file.

    SOURCE is an ONNX file, a checkpoint, a torch.export file, TorchScript or a uctk run.
    """
    from msgspec.structs import replace

    from uctk.export import export_model
    from uctk.export.preprocessing import steps_in_words

    done = export_model(**arguments)
    spec, checks = done.spec, done.spec.provenance
    networks = ", ".join(dict.fromkeys(member.title for member in spec.members))
    say(
        f"Wrote {done.path}: {networks}, {spec.size[0]}x{spec.size[1]}, "
        f"{spec.passes} passes, {spec.precision}."
    )
    members = [replace(member, input=spec.member_input(index)) for index, member in enumerate(spec.members)]
    for steps in dict.fromkeys(", ".join(steps_in_words(member).values()) for member in members):
        say(f"  Input: {steps}.")
    if spec.dropout_sites == "own":
        say("  Dropout: the network's own layers.")
    difference = checks["difference_from_torch"]
    say(f"  In fp32 it differs from its source by at most {difference:.1g} in probability.")
    if figures := checks.get("against_fp32"):
        say(
            "  Mask Dice against fp32 on {images} images: "
            "mean {mean_dice:.4f}, worst {worst_dice:.4f}.".format(**figures)
        )
    if spec.region:
        say(f"  On a CPU, all passes run only where the first leaves a doubt over {spec.region.level:g}.")


COMMANDS = (export,)
