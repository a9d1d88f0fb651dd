"""Training in subprocesses: recovery from a kill, data parallelism, and peak memory."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image

from support import assert_same_weights, run_python, write_color_dataset

SMALL_MODEL_FLAGS = "--widths", "8,16", "--depths", "1,1"
# The script saves at every step, so that many kills interrupt a write.
SAVE_EVERY_STEP_SCRIPT = """
import sys
from repmaf.cli.app import main
from repmaf.training import trainer
trainer.SAVE_INTERVAL_SECONDS = 0
main(sys.argv[1:])
"""
DISTRIBUTED_WORKER_SCRIPT = """
import os, sys, torch
from repmaf.cli.app import main
from repmaf.training import trainer

iterate_outputs = trainer.iterate_outputs
finish_run = trainer.Trainer.finish_run
evaluated_rows = []

def record_evaluated_rows(model, examples, *arguments):
    evaluated_rows.append(examples.rows.tolist())
    return iterate_outputs(model, examples, *arguments)

def finish_and_save_state(self, *arguments):
    finish_run(self, *arguments)
    state = {"weights": self.train_step.model.state_dict(), "rows": evaluated_rows[0]}
    torch.save(state, f"rank{os.environ['RANK']}.pt")

trainer.iterate_outputs = record_evaluated_rows
trainer.Trainer.finish_run = finish_and_save_state
main(sys.argv[1:])
"""
PEAK_MEMORY_SCRIPT = """
import re, sys, repmaf
sizes = {"widths": (4,), "depths": (1,), "batch": 8, "input_size": (224, 224)}
repmaf.train(sys.argv[1], "".join(sys.argv[1:]), epochs=1, stream=sys.argv[2] == "stream", **sizes)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.usefixtures("cpu_only")
def test_resume_after_random_kills_matches_uninterrupted_run(cli, color_dataset, tmp_path):
    options = (
        "train",
        "--data",
        color_dataset,
        *SMALL_MODEL_FLAGS,
        "--epochs",
        "20",
        "--resume",
        "--out",
    )
    command = [
        sys.executable,
        "-c",
        SAVE_EVERY_STEP_SCRIPT,
        *map(str, options),
        tmp_path / "killed",
    ]
    for delay in np.random.default_rng(0).uniform(0.05, 0.8, 3):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if line.startswith("Recipe"))
            time.sleep(delay)
            process.kill()
        assert process.returncode != 0
    assert "Resuming from step" in cli(*options, tmp_path / "killed").err
    cli(*options, tmp_path / "uninterrupted")
    for name in ("best.pth", "last.pth"):
        assert_same_weights(tmp_path / "killed" / name, tmp_path / "uninterrupted" / name)
    assert not list(tmp_path.glob("killed/.repmaf-*/*"))


@pytest.mark.usefixtures("cpu_only")
def test_two_processes_have_equal_weights_and_disjoint_validation_shards(tmp_path):
    write_color_dataset(tmp_path / "train", each=20)
    write_color_dataset(tmp_path / "val", each=7, seed=1)
    (tmp_path / "worker.py").write_text(DISTRIBUTED_WORKER_SCRIPT)
    launcher = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"
    rendezvous = "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"
    options = "--data", ".", "--out", "run", *SMALL_MODEL_FLAGS, "--epochs", 15, "--json", "-"
    result = run_python(*launcher, *rendezvous, "worker.py", "train", *options, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)  # Only the main process prints it.
    assert (report["val_images"], report["val_top1"]) == (21, 100)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert sorted(first["rows"] + second["rows"]) == list(range(60, 81))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.usefixtures("cpu_only")
def test_streaming_memory_is_independent_of_dataset_size(tmp_path):
    for count in (150, 1500):
        for index in range(count):
            path = tmp_path / str(count) / str(index % 2) / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (8, 8), (index % 256, index // 256, 0)).save(path)
    small, large, resident = (
        int(run_python("-c", PEAK_MEMORY_SCRIPT, tmp_path / count, mode).stdout) / 1000
        for count, mode in (("150", "stream"), ("1500", "stream"), ("1500", "resident"))
    )
    assert large - small < 50  # In MB. The additional images' pixels take 203 MB.
    assert resident - large > 150
