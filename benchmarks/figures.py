"""Measure the figures on this machine, and write them into docs/benchmarks.md and README.md.

python figures.py CHECKPOINT CIFAR10 [SECTION ...]

CHECKPOINT is a full-size RepMAF-V2 that was trained on the image directory CIFAR10. With no
SECTION it runs them all, which takes about four hours on two cores. Keep the machine idle.
"""

import sys
from pathlib import Path

from pages import (
    BENCHMARK_PAGE,
    README,
    format_headline_figures,
    format_row,
    format_table,
    replace_region,
)
from sections import (
    commands,
    correct_models,
    ensembles,
    families,
    full_model,
    mobile,
    mutations,
    timm_models,
    training,
)
from sections.inputs import Inputs, Rows

from repmaf.timing.machine import describe_machine
from repmaf.utils.files import create_temporary_directory, write_atomically

MODULES = (
    full_model,
    mobile,
    timm_models,
    ensembles,
    training,
    commands,
    mutations,
    correct_models,
    families,
)
SECTIONS = {name: section for module in MODULES for name, section in module.SECTIONS.items()}


def write_region(path: Path, name: str, content: str) -> None:
    """Replace the generated region `name` of the page at `path`."""
    write_atomically(path, replace_region(path.read_text(encoding="utf-8"), name, content).encode())


def write_section(name: str, rows: Rows) -> None:
    """Print each of `rows`, and write their table and the CPU into the region `name`."""
    table = []
    for row in rows:
        table.append(row)
        print(format_row(row), flush=True)
    machine = describe_machine(())
    caption = f"*{machine.cpu}, with {', '.join(machine.vector_instructions)}.*"
    write_region(BENCHMARK_PAGE, name, f"{format_table(table)}\n\n{caption}")


def main(checkpoint: str, data: str, *names: str) -> None:
    if set(names) - SECTIONS.keys():
        sys.exit(f"Unknown SECTION. Choose from: {', '.join(SECTIONS)}.")
    with create_temporary_directory() as directory:
        inputs = Inputs(Path(checkpoint).resolve(), Path(data).resolve(), directory)
        for name in names or SECTIONS:
            write_section(name, SECTIONS[name](inputs))
    headline = format_headline_figures(BENCHMARK_PAGE.read_text(encoding="utf-8"))
    write_region(README, "headline", headline)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
