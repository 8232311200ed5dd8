"""Losses, ensembles, MC dropout and temperature on MRI, and one model for two organs.

    python benchmarks/calibration.py DATA RUNS [--setting paper --prostatex FOLDER]

DATA holds acdc/, promise12/, brats/, busi/ and ddti/. A PROSTATEx folder has NIfTI images and masks.
With one, the prostate model trains on it and PROMISE12 is the test from other centres.
"""

import experiment as ex
import numpy as np

import uctk
from uctk.data.tables import write_table
from uctk.settings import CalibrateSettings, InputSettings, TrainSettings

PARTS = ("dice", "ce", "prostate", "brain", "joint")
TESTED = 14
CALIBRATING = 10


def settings(options, **changes):
    recipe = (
        ex.REDUCED | {"epochs": 12, "learning_rate": 2e-3}
        if options.reduced
        else {"size": (224,), "epochs": 100}
    )
    return TrainSettings(**recipe | {"mirror_passes": False, "buffer_size": 0, "dropout": 0} | changes)


def line(name, folder):
    measured = ex.metrics(folder)
    flags = measured["flags"]
    return {
        "Model": name,
        "Dice": ex.reported(measured, "dice"),
        "HD95 mm": ex.reported(measured, "hd95_mm", ".1f"),
        "NLL": ex.reported(measured, "nll_box"),
        "Brier": ex.reported(measured, "brier_box"),
        "ECE": ex.reported(measured, "ece_box"),
        "r": ex.figure(flags["entropy_logit_dice_r"], flags["entropy_logit_dice_r_interval"], ".2f"),
    }


def heart(options, loss):
    """Each ACDC volume is another patient. They train, fit the temperature, or are tested."""
    data = options.data / "acdc"
    runs = options.runs / "acdc"
    names = sorted(path.name for path in data.glob("*.nii.gz") if "_gt" not in path.name)
    test, fit, train = np.split(np.random.default_rng(0).permutation(names), [TESTED, TESTED + CALIBRATING])
    for table, sides in {"test": [[], test], "fit": [[], fit], "split": [train, fit]}.items():
        lines = [
            {"path": n, "split": side}
            for side, paths in zip(("train", "val"), sides, strict=True)
            for n in paths
        ]
        write_table(runs / f"{table}.csv", ("path", "split"), lines)

    def trained(name, **changes):
        split = str(runs / "split.csv")
        recipe = settings(
            options, loss=loss, split=split, spacing=1.6 if options.reduced else 1.25, **changes
        )
        return ex.once(
            runs / name, lambda out: uctk.train_model(data, out, recipe, inputs=InputSettings(files=split))
        )

    def tested(name, model):
        return line(name, ex.evaluate(runs / f"{loss}-test" / name, data, model, files=runs / "test.csv"))

    most = 5 if options.reduced else 60
    run = trained(loss, members=most)
    members = [
        run / "checkpoint.safetensors",
        *(run / f"checkpoint-{i}.safetensors" for i in range(2, most + 1)),
    ]
    models = {
        f"ensemble of {n}": ex.export(run / f"first-{n}.onnx", members[:n]) for n in range(1, min(most, 6))
    }
    models[f"ensemble of {most}"] = run / "model.onnx"
    models["temperature"] = run / "tempered.onnx"
    if not models["temperature"].exists():
        inputs = InputSettings(files=str(runs / "fit.csv"))
        uctk.calibrate_model(
            data, models["temperature"], run / "first-1.onnx", CalibrateSettings(ood="none"), inputs=inputs
        )
    segnet = trained(f"{loss}-segnet", dropout=0.5, dropout_sites="segnet")
    models["MC dropout"] = (
        segnet / "model.onnx" if options.reduced else ex.export(segnet / "60.onnx", segnet, passes=60)
    )
    ex.show(f"ACDC, {loss} loss", [tested(*model) for model in models.items()])


def one_run(options, name, data, **changes):
    recipe = settings(options, dropout=0.3, **changes)
    return ex.once(options.runs / name, lambda out: uctk.train_model(data, out, recipe))


def prostate(options):
    promise = options.data / "promise12"
    run = one_run(options, "prostate", options.prostatex or promise, validation=0.3)
    lines = [line("held out", run)]
    if options.prostatex:
        lines.append(line("PROMISE12", ex.evaluate(run / "promise12", promise, run / "model.onnx")))
    ex.show("Prostate", lines)


def joint(options):
    """Both single-organ models and the joint one have the same held-out images."""
    recipe = ex.paper_1(options, buffer_size=0)
    thyroid = options.data / "ddti"
    single = {
        "busi": ex.busi(options),
        "ddti": ex.once(options.runs / "ddti", lambda out: uctk.train_model(thyroid, out, recipe)),
    }
    split = options.runs / "joint.csv"
    sides = [
        row | {"path": f"{name}/{row['path']}"}
        for name, run in single.items()
        for row in ex.rows(run / "split.csv")
    ]
    write_table(split, ("path", "split"), sides)
    recipe = ex.paper_1(options, buffer_size=0, split=str(split))
    both = ex.once(
        options.runs / "joint", lambda out: uctk.train_model([*ex.lesions(options), thyroid], out, recipe)
    )
    lines = []
    for name, run in single.items():
        held_out = run / "validation" / "scores.csv"
        shared = ex.evaluate(both / name, options.data / name, both / "model.onnx", files=held_out)
        alone, together = ex.column(run / "validation", "dice"), ex.column(shared, "dice")
        lines.append(
            {
                "Set": name,
                "Own model": ex.mean(alone),
                "Joint model": ex.mean(together),
                "Difference": ex.mean(together - alone, "+.3f"),
                "ECE, own": ex.reported(ex.metrics(run), "ece"),
                "ECE, joint": ex.reported(ex.metrics(shared), "ece"),
            }
        )
    ex.show("One model for two organs", lines)


def main():
    options = ex.arguments(__doc__, PARTS, prostatex="PROSTATEx as NIfTI, with its masks.")
    for part in options.parts:
        if part in ("dice", "ce"):
            heart(options, part)
        elif part == "brain":
            ex.show(
                "BraTS",
                [
                    line(
                        "held out",
                        one_run(options, "brain", options.data / "brats", validation=0.34, epochs=50),
                    )
                ],
            )
        else:
            {"prostate": prostate, "joint": joint}[part](options)


if __name__ == "__main__":
    main()
