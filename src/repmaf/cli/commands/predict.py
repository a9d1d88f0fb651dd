"""`repmaf predict`."""

from typing import TYPE_CHECKING

from repmaf.cli.command import Command
from repmaf.cli.runtime_choices import ARTIFACT_RUNTIMES
from repmaf.cli.terminal import print_line
from repmaf.options.predict import PredictOptions
from repmaf.utils.text import format_count, format_truncated_list

if TYPE_CHECKING:
    from repmaf.workflows.prediction_schema import AnyPrediction, PredictReport

_MAX_PRINTED_VALUES = 6


def _render_predictions(report: "PredictReport") -> None:
    if report.evidence != "run":
        print_line(f"Evaluated by {report.runtime}.", stderr=True)
    for prediction in report.predictions:
        text, *details = _format_prediction(prediction)
        if paths := [str(x) for name, x in prediction if name in ("file", "drawing") and x]:
            text += f" -> {', '.join(paths)}"
        print_line(f"{prediction.image}: {text}")
        for detail in details:
            print_line(f"  {detail}")
    for note in report.notes:
        print_line(note, stderr=True)
    for failure in report.failures[1:]:  # The command's error message has the first failure.
        print_line(f"Error: {failure.error}", stderr=True)


def _format_prediction(prediction: "AnyPrediction") -> list[str]:
    """Return the summary of `prediction`, and then a line for each detection."""
    from repmaf.workflows import prediction_schema as schema  # Late, so that `--help` is fast.

    match prediction:
        case schema.Prediction(top=scores):
            return [", ".join(f"{score.label} {score.probability:.1%}" for score in scores)]
        case schema.MaskPrediction(classes=classes):
            return [", ".join(f"{x.label} {x.fraction:.1%}" for x in classes)]
        case schema.DetectionPrediction(detections=detections):
            template = "{} {:.1%} at left {:.0f}, top {:.0f}, right {:.0f}, bottom {:.0f}"
            lines = (template.format(x.label, x.score, *x.box) for x in detections)
            return [format_count(len(detections), "detection"), *lines]
        case schema.EmbeddingPrediction(embedding=embedding):
            return [format_truncated_list((f"{x:.4g}" for x in embedding), _MAX_PRINTED_VALUES)]
        case schema.OutputPrediction(outputs=outputs):
            texts = (
                f"{x.name} {list(x.shape)} from {x.minimum:.4g} to {x.maximum:.4g}" for x in outputs
            )
            return ["; ".join(texts)]


COMMAND = Command(
    name="predict",
    example="repmaf predict model.onnx photo.jpg --top 5",
    options_class=PredictOptions,
    render=_render_predictions,
    flag_overrides={"runtime": ARTIFACT_RUNTIMES},
)
