from repmaf.timing import clock


def test_time_interleaved_alternates_candidates_and_excludes_warm_up(monkeypatch):
    now = 0.0
    calls = []
    monkeypatch.setattr(clock.time, "perf_counter", lambda: now)

    def build_candidate(name, seconds):
        def advance_clock():
            nonlocal now
            now += seconds if name in calls else 100
            calls.append(name)

        return advance_clock

    candidates = {"a": build_candidate("a", 1), "b": build_candidate("b", 2)}
    assert clock.time_interleaved(candidates, seconds=18) == {"a": [[1]] * 6, "b": [[2]] * 6}
    assert "".join(calls) == "aabb" + "abba" * 3
