"""The small version of the benchmark against the peers, and the turns that compiled cases take."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_peers_and_lowtide_save_memory_with_the_same_gradients(tmp_path):
    peers = ["checkpoint 1/1", "selective"]
    arguments = ["llama", "--size", "small", "--shares", "0.5", "--peers", *peers, "-o", tmp_path]
    subprocess.run([sys.executable, "-m", "bench", "curves", *arguments], check=True, cwd=ROOT)

    rows = {row["label"]: row for row in json.loads((tmp_path / "curves.json").read_text())["rows"]}
    assert rows["lowtide 50%"]["peak"] <= 0.5
    for peer in peers:
        assert rows[f"lowtide at {peer}"]["peak"] <= rows[peer]["peak"] < 1
        assert rows[f"lowtide at {peer}"]["gradient_error"] == rows[peer]["gradient_error"] == 0
    assert rows["exact"]["identical"]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_no_job_comes_or_goes_while_another_is_measured(tmp_path):
    command = [sys.executable, "-m", "tests.python.jobs_in_turns", tmp_path]
    assert json.loads(subprocess.check_output(command, cwd=ROOT)) == [False] * 5
