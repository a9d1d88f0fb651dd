import json

from repmaf.benchmarking import runner
from repmaf.optimization import lowering_search, tuner
from repmaf.timing import clock
from support import NO_FOOTPRINT


def time_with_short_duration(calls, *_):
    return clock.time_interleaved(calls, 0.01)


def test_demo_trains_exports_verifies_and_benchmarks(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(lowering_search, "SEARCH_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(runner, "measure_footprint", lambda _: NO_FOOTPRINT)
    monkeypatch.setattr(runner, "time_interleaved", time_with_short_duration)
    monkeypatch.setattr(tuner, "time_interleaved", time_with_short_duration)
    result = cli("demo", "--out", tmp_path / "demo", "--json", tmp_path / "demo.json")
    report = json.loads((tmp_path / "demo.json").read_text())
    assert all(text in result.out for text in ("Top-1", "Parity        passed", "vs stock"))
    assert report["verification"]["accuracy"]["artifact_top1"] > 90
    assert "not empty" in cli("demo", "--out", tmp_path / "demo").err
