"""`report`, `diff` and `buckets`: what they write and what they read."""

import csv
import gzip
import json
from collections import defaultdict
from itertools import pairwise

import pytest

MIB = 2**20


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_trace_follows_the_chrome_format(run, chain, tmp_path):
    plan = run("plan", chain(), "--budget", "50%", "--strategy", "swap", "-o", "p.json", "--json")
    run("report", chain(), "--plan", "p.json", "-o", "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["ph"] for event in events} == {"M", "X", "C"}
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    tracks, peaks = defaultdict(list), defaultdict(int)
    for event in events:
        process = names[event["pid"], None]
        if event["ph"] == "X":
            assert event["name"] and event["ts"] >= 0 and event["dur"] >= 0
            tracks[process, names[event["pid"], event["tid"]]].append(event)
        if event["ph"] == "C" and event["name"] == "memory":
            peaks[process] = max(peaks[process], event["args"]["bytes"])

    assert peaks == {"measured": 136 * MIB, "planned": plan["peak_bytes"]}
    assert [event["dur"] for event in tracks["measured", "compute"]] == [1000] * 12 + [2000] * 12
    for track in ["copy out", "copy in"]:
        assert sum(e["args"]["bytes"] for e in tracks["planned", track]) == plan["swapped_bytes"]
    for track in tracks.values():
        for one, other in pairwise(sorted(track, key=lambda event: event["ts"])):
            assert round(one["ts"] + one["dur"], 3) <= other["ts"]


def test_the_csv_has_a_row_for_each_op(run, chain, tmp_path):
    plan = run("plan", chain(), "--budget", "50%", "-o", "plan.json", "--json")
    run("report", chain(), "--plan", "plan.json", "-o", "OPS.CSV")
    rows = read_csv(tmp_path / "OPS.CSV")
    assert [row["phase"] for row in rows] == ["forward"] * 12 + ["backward"] * 12
    assert float(rows[-1]["cumulative_seconds"]) == pytest.approx(0.036)
    assert max(int(row["planned_peak_bytes"]) for row in rows) == plan["peak_bytes"]
    assert sum(int(row["swapped_bytes"]) for row in rows) == plan["swapped_bytes"]


def test_names_stay_text_in_the_csv(run, chain, tmp_path):
    run("report", chain(["=1+1", " @x", "-2", 'a,"b";c', "\t=1", "größe"]), "-o", "ops.csv")
    modules = [row["module"] for row in read_csv(tmp_path / "ops.csv")[:6]]
    assert modules == ["'=1+1", "' @x", "'-2", 'a,"b";c', "\\x09=1", "größe"]


def test_a_refused_report_leaves_files_as_they_were(run, chain, tmp_path):
    run("plan", chain(8, "other.json"), "--budget", "80%", "-o", "plan.json")
    profile = chain()
    (tmp_path / "old.html").write_text("old")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for words, cause in [
        (["--plan", "plan.json", "-o", "old.html"], "another profile"),
        (["-o", "report.pdf"], ".html"),
        (["-o", profile], "input"),
        (["--plan", "plan.json", "-o", "plan.json"], "input"),
        (["-o", "missing/report.html"], "no folder"),
    ]:
        assert cause in run("report", profile, *words, status=2)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_diff_names_what_changed(run, chain):
    before, after = chain(4), chain(5, "after.json")
    peak = run("diff", before, after, "--json")["bytes_at_peak"][0]
    assert peak == {"name": "peak", "before": 48 * MIB, "after": 59 * MIB}
    assert "net.4 0 s 3.00 ms +3.00 ms new" in " ".join(run("diff", before, after).split())


def test_buckets_weighs_the_start_up_cost(run, chain):
    advice = run("buckets", chain(4), "--latency", "3ms", "--bandwidth", "1000GB/s", "--json")
    assert [gradient["name"][:5] for gradient in advice["gradients"]] == [
        f"net.{i}" for i in (3, 2, 1, 0)
    ]
    assert advice["per_layer"]["exposed_seconds"] == pytest.approx(0.006, abs=1e-5)
    assert advice["optimal"]["exposed_seconds"] == pytest.approx(0.003, abs=1e-5)
    assert "--bandwidth" in run("buckets", chain(4), "--latency", "3ms", status=2)


def test_op_times_are_read_from_a_torch_profiler_trace(run, tmp_path):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True, with_stack=True) as seen:
        model(torch.ones(2, 8)).sum().backward()
        optimizer.step()
    seen.export_chrome_trace(str(tmp_path / "torch.json"))

    run("report", "torch.json", "-o", "ops.csv")
    rows = defaultdict(list)
    for row in read_csv(tmp_path / "ops.csv"):
        rows[row["op"]].append(row)
    expected = [e.cpu_time_total / 1e6 for e in seen.events() if e.name == "aten::addmm"]
    assert [float(row["device_seconds"]) for row in rows["aten::addmm"]] == pytest.approx(
        expected, abs=1e-6
    )
    assert rows["aten::addmm"][0]["arguments"] == "f32[16], f32[2,8], f32[8,16]"
    assert [(row["phase"], row["module"]) for row in rows["aten::tanh_backward"]] == [
        ("backward", "Sequential_0.Tanh_0")
    ]
    assert [row["phase"] for row in rows["aten::add_"]] == ["optimizer"] * 4

    (tmp_path / "torch.json.gz").write_bytes(gzip.compress((tmp_path / "torch.json").read_bytes()))
    run("report", "torch.json.gz", "-o", "unpacked.csv")
    assert read_csv(tmp_path / "unpacked.csv") == read_csv(tmp_path / "ops.csv")
