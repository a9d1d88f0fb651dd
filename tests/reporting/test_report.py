import json
import shlex
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import onnx
import pytest

import repmaf
from repmaf.backends.artifacts import read_manifest
from repmaf.backends.registry import get_backend
from repmaf.backends.runtimes import explain_unavailability
from repmaf.optimization import lowering_search
from repmaf.reporting.block_timing import time_blocks
from repmaf.reporting.page import render_page
from repmaf.reporting.variants import format_export_command
from support import (
    LABELS,
    build_tiny_checkpoint,
    generate_noise,
    require_format,
    write_color_dataset,
)

MARKUP_LABELS = ("<img src=x onerror=alert(1)>", "a&amp;b", "{{ 7 * 7 }}")
MARKUP_NAME = "<b>$(id) 'model'"


class ParsedPage(HTMLParser):
    """The tags, link targets and text of an HTML document."""

    def __init__(self, text):
        super().__init__()
        self.tags = set()
        self.links = []
        self.text = ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    for format in ("coreml", "tensorrt", "ncnn"):
        require_format(format)
    directory = tmp_path_factory.mktemp("report")
    replace(build_tiny_checkpoint(), labels=MARKUP_LABELS).save(
        path := directory / f"{MARKUP_NAME}.pth"
    )
    data = write_color_dataset(directory / "images", each=50, size=(24, 20))
    for label, markup_label in zip(LABELS, MARKUP_LABELS, strict=True):
        (data / label).rename(data / markup_label)

    def raise_parity_error(*arguments):
        raise repmaf.ParityError("An <injected> fault.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            lowering_search, "tune_lowering", lambda model, manifest, *_: (manifest.lowering, None)
        )
        patch.setattr(get_backend("ncnn").exporter, "export_graph", raise_parity_error)
        formats = "onnx", "coreml", "tensorrt", "ncnn"
        return repmaf.report(path, data, batch=2, formats=formats, seconds=0.01)


def test_report_times_only_executed_entries_and_selects_fastest(report):
    statuses = {x.format: x.status for x in report.entries}
    assert statuses == {
        "onnx": "run",
        "coreml": "interpreted" if explain_unavailability("coreml") else "run",
        "tensorrt": "built, not run" if explain_unavailability("trt") else "run",
        "ncnn": "failed",
    }
    for entry in report.entries:
        assert (entry.timing is not None) == (entry.status == "run")
        assert (entry.accuracy is not None) == (entry.status in ("run", "interpreted"))
    throughputs = {
        i: x.timing.images_per_second.value for i, x in enumerate(report.entries) if x.timing
    }
    repmaf_indices = [i for i in throughputs if report.entries[i].command]
    assert report.fastest == max(repmaf_indices, key=throughputs.get)
    exact = report.entries[report.fastest_exact]
    stock_throughput = max(throughputs[i] for i in throughputs if i not in repmaf_indices)
    assert exact.speedup.value == pytest.approx(
        throughputs[report.fastest_exact] / stock_throughput
    )
    assert (exact.accuracy.agreement, exact.accuracy.after) == (100, report.checkpoint_top1.value)


def test_report_page_is_self_contained_and_escapes_user_text(report):
    page = ParsedPage(report.page.read_text(encoding="utf-8"))
    assert not page.tags & {"script", "img", "link", "injected"}
    assert "svg" in page.tags
    assert all(link.startswith("#") for link in page.links)
    for text in (*MARKUP_LABELS, MARKUP_NAME, "An <injected> fault.", "stage2.1"):
        assert text in page.text
    assert json.loads(report.page.with_suffix(".json").read_text()) == report.model_dump(
        mode="json"
    )


def test_render_page_notes_absence_of_timed_entries(report):
    untimed_entries = tuple(entry for entry in report.entries if not entry.timing)
    changes = {"entries": untimed_entries, "fastest": None, "fastest_exact": None}
    assert "none is timed" in render_page(report.model_copy(update=changes))


def test_entry_command_reproduces_artifact(report, cli):
    entry = next(x for x in report.entries if x.name == "ONNX INT8")
    program, *arguments = shlex.split(entry.command)
    assert (program, cli(*arguments).code) == ("repmaf", 0)
    output_path = Path(arguments[-1])
    assert read_manifest(output_path).precision == "int8"
    assert output_path.stat().st_size == pytest.approx(entry.file_bytes, rel=0.01)


def test_format_export_command_includes_checkpoint_options():
    options = {
        "model_args": {"act": "3"},
        "input_size": (8, 6),
        "mean": (0.5, 0.25, 1),
        "arch": None,
    }
    assert shlex.split(format_export_command("onnx", Path("-a b.pth"), options))[3:] == [
        *("./-a b.pth", "--model-arg", "act='3'", "--input-size", "8x6", "--mean", "0.5,0.25,1")
    ]


@pytest.mark.parametrize("name", ["repmaf-v2", "repmss"])
def test_time_blocks_covers_every_block(export_tiny_model, name):
    inputs = {"input": generate_noise(2, 3, 24, 20)}
    blocks = time_blocks(onnx.load(export_tiny_model(name)[1]), inputs, 1, 0.01)
    assert [x.name for x in blocks] == ["stem", "stage1.0", "stage2.0", "stage2.1", "head"]
    assert sum(x.percent for x in blocks) == pytest.approx(100)


def test_report_rejects_invalid_output_and_format(cli, checkpoint, split_dataset, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for options, message in [
        (["-o", tmp_path / "config.html"], "is not part of an earlier report"),
        (["-o", tmp_path / "report.pdf"], "must end in .html"),
        (["--formats", "onnx,tflite"], "Unknown format 'tflite'"),
    ]:
        result = cli("report", checkpoint, "--data", split_dataset, *options)
        assert (result.code, message in result.err) == (2, True)
