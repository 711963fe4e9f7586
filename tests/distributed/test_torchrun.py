"""The two things that only the real launcher shows."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from lowprec.cli import launch
from lowprec.distributed.world import World
from tests.training.outputs import report

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="needs signals")]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def test_a_mistake_is_printed_once(tmp_path):
    recipe = tmp_path / "mine.py"
    recipe.write_text("from lowprec.config import RecipeConfig as Config\ndef main(cfg): pass\n")
    command = [*TORCHRUN, "--nproc_per_node=3", "-m", "lowprec", "run", recipe, "sead=1"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode != 0 and ended.stderr.count("tune: error") == 1 and "seed" in ended.stderr


def test_the_check_before_the_launch_sees_the_ranks_to_come():
    with launch.expecting_ranks(["--nnodes", "3", "--nproc_per_node", "2"]):
        assert World.from_environment() == World(0, 6, 2)
    assert World.from_environment() == World()


def test_when_rank_zero_is_killed_the_other_says_so_and_one_process_resumes(models, data, tmp_path, finetune):
    folder, log = tmp_path / "out", tmp_path / "log"
    run = ["lr_scheduler.name=constant", "distributed.strategy=fsdp", "save_every_n_steps=2", "optimizer.lr=3e-3"]
    inputs = [f"model={models('llama')}", f"dataset.source={data}", f"output_dir={folder}", "device=cpu"]
    command = [*TORCHRUN, "--nproc_per_node=2", "-m", "lowprec", "run", "finetune", *inputs, *run, "max_steps=9999"]
    with log.open("w") as file, psutil.Popen(command, stderr=file) as launcher:
        try:
            deadline = time.monotonic() + 180
            while not any(folder.glob("checkpoints/step-*")):
                assert launcher.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            next(child for child in launcher.children() if child.environ().get("RANK") == "0").kill()
            assert launcher.wait(60) != 0
        finally:
            if launcher.is_running():
                launcher.terminate()
    assert "tune: error: rank 1: Lost contact with another rank" in log.read_text()
    steps = int(max(folder.glob("checkpoints/step-*")).name.removeprefix("step-")) + 1
    assert report(finetune("out", *run, f"max_steps={steps}", "resume_from_checkpoint=true"))["steps"] == steps
