"""The command that makes model files: export."""

from typing import Any

import click

from uctk.cli import options
from uctk.cli.console import say
from uctk.settings import ExportSettings


@click.command()
@click.argument("checkpoints", metavar="CKPT...", nargs=-1, required=True, type=options.PATH)
@options.output("The ONNX file to write.")
@options.settings(settings=ExportSettings)
def export(**arguments: Any) -> None:
    """Turn a checkpoint, or several as an ensemble, into one checked model file."""
    from uctk.export import export_model

    done = export_model(**arguments)
    spec, checks = done.spec, done.spec.provenance
    networks = ", ".join(dict.fromkeys(f"{member.arch} on {member.encoder}" for member in spec.members))
    say(
        f"Wrote {done.path}: {networks}, {spec.size[0]}x{spec.size[1]}, "
        f"{spec.passes * spec.views} passes, {spec.precision}."
    )
    say(f"  Input: {spec.channels} channel(s), mean {spec.members[0].mean}, std {spec.members[0].std}.")
    say(f"  In fp32 it differs from PyTorch by at most {checks['difference_from_torch']:.1g} in probability.")
    if figures := checks.get("against_fp32"):
        say(
            "  Mask Dice against fp32 on {images} images: "
            "mean {mean_dice:.4f}, worst {worst_dice:.4f}.".format(**figures)
        )


COMMANDS = (export,)
