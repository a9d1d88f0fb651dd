"""Train the pets segmenter and detector, and compare each artifact's accuracy with PyTorch's."""

import argparse
import io
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import torch
from comparison import MAX_DIFFERENCE, MODELS, build_table_rows, compare_artifacts
from ground_truth import write_detection_dataset, write_segmentation_dataset
from pages import format_table
from training import train_detector, train_segmenter

from repmaf.backends.registry import BACKENDS
from repmaf.utils.files import write_atomically


def train_models(arguments: argparse.Namespace) -> None:
    directory = arguments.directory
    write_segmentation_dataset(arguments.images, arguments.masks, directory / "segmentation")
    write_detection_dataset(arguments.images, arguments.heads, directory / "detection")
    for name, dataset_name, train_model in (
        ("detector", "detection", train_detector),
        ("segmenter", "segmentation", train_segmenter),
    ):
        model = train_model(directory / dataset_name, arguments.steps)
        buffer = io.BytesIO()
        torch.save(model.state_dict(), buffer)
        write_atomically(directory / f"{name}.pth", buffer.getvalue())


def compare_models(arguments: argparse.Namespace) -> None:
    failures = []
    for model in MODELS:
        results = []
        for result in compare_artifacts(model, arguments.directory, arguments.formats):
            print(f"{model.name}, {result.title}: {result.difference:.4f} points", file=sys.stderr)
            results.append(result)
            if not result.difference <= MAX_DIFFERENCE:
                failures.append(f"{model.name}, {result.title}")
        print(f"The pets {model.name}:\n\n{format_table(build_table_rows(results))}\n", flush=True)
    if failures:
        sys.exit(f"The difference exceeds {MAX_DIFFERENCE} points for: {'; '.join(failures)}.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    train = commands.add_parser("train", help="write the datasets and the two state dicts")
    train.add_argument("directory", type=Path, help="the output directory")
    train.add_argument("--images", type=Path, required=True, help="{train,test}/BREED/NAME.jpg")
    train.add_argument("--masks", type=Path, required=True, help="{train,test}/BREED/NAME.png")
    train.add_argument("--heads", type=Path, required=True, help="file,label,xmin,ymin,xmax,ymax")
    train.add_argument("--steps", type=int, default=2000, help="the steps for each model")
    train.set_defaults(run_command=train_models)
    compare = commands.add_parser("compare", help="export both models, and print their scores")
    compare.add_argument("directory", type=Path, help="the output directory of train")
    compare.add_argument("--formats", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    compare.set_defaults(run_command=compare_models)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(1)  # The weights depend on the thread count, through rounding.
    torch.set_flush_denormal(True)
    arguments.run_command(arguments)


if __name__ == "__main__":
    main()
