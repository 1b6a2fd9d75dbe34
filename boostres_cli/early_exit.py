"""`boostres early-exit`: a faster copy of a trained image classifier."""

import math
from typing import Annotated

import typer

from boostres_cli import options, runtime

app = typer.Typer()

_MAX_REPORT_IMAGES = 500


@app.command("early-exit")
def early_exit(
    model: Annotated[str, typer.Argument(help="A .keras file, such as a fine-tune's.")],
    data: Annotated[
        str, typer.Argument(help="A folder or Parquet file of images that it was not trained on.")
    ],
    max_disagreement: Annotated[
        float, typer.Option(help="The share of images that may get another class.")
    ] = 0.01,
    precision: Annotated[
        str, typer.Option(help="float32, or int8 with float32 for the doubtful images.")
    ] = "float32",
    batch_size: Annotated[
        int, typer.Option(min=1, help="The number of images that will be served at once.")
    ] = 32,
    activation: options.Activation = None,
    out: Annotated[
        str | None, typer.Option(help="Defaults to MODEL_early_exit.keras, without --export.")
    ] = None,
    export: Annotated[
        str | None, typer.Option(help="Write a .tflite file, or a SavedModel as saved_models/NAME.")
    ] = None,
) -> None:
    """Let each image stop at the first block that suffices, and report the gain."""
    with runtime.library():
        import keras_boostres as kb
        from keras_boostres._checks import check_number
        from keras_boostres._io import paths
        from keras_boostres._io.files import staged
        from keras_boostres.exits.calibration import rows_needed
        from keras_boostres.experiments.labelling import unlabelled_batches
        from keras_boostres.experiments.runner import recorded_class_names
        from keras_boostres.serving.writers import check_request

        check_number("--max-disagreement", max_disagreement, 0, 1)
        if out is None and export is None:
            out = f"{model.removesuffix('.keras')}_early_exit.keras"
        if out is not None:
            if paths.is_same(out, model):
                raise ValueError(f"--out would replace the input {out}. Choose another file.")
            options.check_out(out)
        if export is not None:
            check_request(export, "saved_model")
        loaded = kb.load(model)
        batches = unlabelled_batches(loaded, data, batch_size)

        # The report is made on images of its own, where there are enough to spare some.
        has_spare = len(batches.files) >= max(1000, 2 * rows_needed(max_disagreement))
        report_batches = math.ceil(len(batches) * _MAX_REPORT_IMAGES / len(batches.files))
        held_out_batches = min(len(batches) // 10, report_batches) if has_spare else 0
        fast = kb.early_exit(
            loaded,
            data=batches.skip(held_out_batches),
            max_disagreement=max_disagreement,
            precision=precision,
            activation=activation,
        )
        written: list[object] = []
        if out is not None:
            with staged(out) as scratch:
                fast.save(scratch)
            written.append(out)
        if export is not None:
            names = fast.class_names or recorded_class_names(model)
            written.append(kb.export(fast, export, class_names=names))
        report = fast.report(batches.take(held_out_batches or report_batches), verbose=0)

    print(report)
    if not held_out_batches:
        print("The exits were made from these images, so others will change class more often.")
    print(*written, sep="\n")
