"""The generated regions of the benchmark page and of the README."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from repmaf.quantization.config import select_local_form

ROOT = Path(__file__).parents[1]
BENCHMARK_PAGE = ROOT / "docs" / "benchmarks.md"
README = ROOT / "README.md"


def format_row(cells: Iterable[object]) -> str:
    """Return `cells` as a row of a Markdown table."""
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Return a Markdown table whose headings are the first of `rows`."""
    return "\n".join(map(format_row, [rows[0], ["---"] * len(rows[0]), *rows[1:]]))


def replace_region(page: str, name: str, content: str) -> str:
    """Return `page` with `content` between the markers of the region `name`."""
    before, _, after = _split_at_region(page, name)
    return f"{before}\n{content}\n{after}"


def read_table(page: str, name: str) -> list[dict[str, str]]:
    """Return the rows of the table in the region `name`, keyed by heading."""
    lines = [line for line in _split_at_region(page, name)[1].splitlines() if line.startswith("|")]
    headings, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in lines)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def format_headline_figures(page: str) -> str:
    """Return the README's figures, taken from the tables of the benchmark `page`."""
    cpu = _split_at_region(page, "speed")[1].strip().splitlines()[-1].strip("*.")
    introduction = (
        f"The full-size RepMAF-V2 at 32x32, on two threads ({cpu}), side by side with the stock\n"
        "export. Accuracy is on CIFAR-10 (JPEG copy)."
    )
    parts = (
        introduction,
        _format_fp32_table(page),
        _format_int8_table(page),
        _format_secondary_figures(page),
    )
    return "\n\n".join(parts)


def _format_fp32_table(page: str) -> str:
    columns = "over stock ONNX Runtime", "over stock OpenVINO"
    rows: list[Sequence[object]] = [("FP32, on the faster runtime", *columns, "relative error")]
    for batch in ("64", "1"):
        candidates = _select_rows(page, "speed", model="full", batch=batch)
        best = max(candidates, key=lambda row: _parse_number(row[columns[0]]))
        speedups = (_remove_interval(best[column]) for column in columns)
        rows.append((f"`--tune --batch {batch}`", *speedups, best["error"]))
    fastest_stock = min(
        read_table(page, "fastest_stock"), key=lambda row: _parse_number(row["speedup"])
    )
    return (
        f"{format_table(rows)}\n\nAt batch 1 the fastest stock runtime is "
        f"{fastest_stock['stock runtime']}, and the speedup over it is only "
        f"**{_remove_interval(fastest_stock['speedup'])}**."
    )


def _format_int8_table(page: str) -> str:
    headings = "INT8, at batch 64", "over ONNX Runtime's quantizer", "over NNCF", "top-1"
    rows: list[Sequence[object]] = [headings]
    titles = {
        "int8": f"`--precision int8 --form {select_local_form()}`",
        "compress": "after `compress --minutes 30 --max-drop 1`: a **pruned model against the "
        "unpruned one**",
    }
    for name, title in titles.items():
        row = _select_rows(page, name, batch="64")[0]
        speedups = map(_remove_interval, (row["over ONNX Runtime's"], row["over NNCF"]))
        rows.append((title, *speedups, row["top-1"]))
    (stock,) = _select_rows(page, "int8", pipeline="stock", batch="64")
    return format_table([*rows, ("ONNX Runtime's quantizer", "", "", stock["top-1"])])


def _format_secondary_figures(page: str) -> str:
    (training,) = read_table(page, "training_accuracy")
    (loop,) = _select_rows(page, "training_speed", loop="repmaf, fast recipe")
    (faults,) = _select_rows(page, "mutations", faults="**all**")
    export_speedup = _remove_interval(training["export's speed-up, batch 1"])
    return (
        f"- With its defaults, `repmaf train` reaches {training['test top-1']} in "
        f"{training['minutes']} minutes on one core, with a small\n  network whose export is "
        f"{export_speedup} as fast as the full model's at batch 1.\n"
        f"- Training the full model is {_remove_interval(loop['over the plain loop'])} as fast as "
        "a plain PyTorch loop on the same CPU.\n"
        f"- In a mutation benchmark, `verify` caught {_remove_interval(faults['caught'])} of the "
        f"{faults['change 1% or more']} injected faults that changed\n  1% of the predictions or "
        "more."
    )


def _split_at_region(page: str, name: str) -> tuple[str, str, str]:
    before, region, after = re.split(rf"(?s)(?<=<!-- {name} -->)(.*?)(?=<!-- end -->)", page)
    return before, region, after


def _select_rows(page: str, name: str, **cells: str) -> list[dict[str, str]]:
    return [row for row in read_table(page, name) if cells.items() <= row.items()]


def _remove_interval(cell: str) -> str:
    return cell.partition(" (")[0]


def _parse_number(cell: str) -> float:
    return float(_remove_interval(cell).rstrip("x"))
