import pytest
import torch
from safetensors.torch import load_file

from lowprec import ConfigError
from tests.training.outputs import metrics, same_weights, weights

ROWWISE = ["embedding_optimizer.name=rowwise_adagrad", "embedding_optimizer.lr=0.01"]
EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.sweep
@pytest.mark.parametrize("extra", ["dtype=fp16", "optimizer_in_bwd=true", "qat.format=q4_0"])
def test_one_number_a_row_and_an_exact_resume(finetune, extra):
    run = [*ROWWISE, extra, "max_steps=4", "save_every_n_steps=2"]
    whole = finetune("whole", *run)
    halfway = min((whole / "checkpoints").glob("step*"))
    state = load_file(halfway / "state" / "optimizer.safetensors")
    assert [key for key in state if key.startswith(EMBEDDING)] == [f"{EMBEDDING}/sum"]
    assert state[f"{EMBEDDING}/sum"].shape == weights(halfway)[EMBEDDING].shape[:1]
    resumed = finetune("resumed", *run, f"resume_from_checkpoint={halfway}")
    assert same_weights(whole, resumed) and metrics(whole, "loss")[-1] == metrics(resumed, "loss")[-1]
    with pytest.raises(ConfigError, match="embedding_optimizer.lr was 0.01"):
        finetune("changed", *run, "embedding_optimizer.lr=0.1", f"resume_from_checkpoint={halfway}")


def test_a_first_step_moves_each_row_by_lr_whatever_the_loss_scale(finetune, models):
    sums = []
    for dtype in ("fp32", "fp16"):
        run = ["max_steps=2", "save_every_n_steps=1", "lr_scheduler.num_warmup_steps=0", f"dtype={dtype}"]
        first = min((finetune(dtype, *ROWWISE, *run) / "checkpoints").glob("step*"))
        sums.append(load_file(first / "state" / "optimizer.safetensors")[f"{EMBEDDING}/sum"])
        moved = (weights(first)[EMBEDDING].float() - weights(models("llama"))[EMBEDDING].float())[sums[0] > 1e-10]
        assert len(moved) and torch.allclose(moved.square().mean(1).sqrt(), torch.tensor(0.01), rtol=0.05)
    assert torch.isclose(sums[1].sum(), sums[0].sum(), rtol=0.05, atol=0)


@pytest.mark.parametrize("mistake", ["lora.rank=2", "embedding_optimizer.name=adam", "embedding_optimizer.lr=-1"])
def test_refusals(finetune, mistake):
    with pytest.raises(ConfigError, match="embedding_optimizer"):
        finetune("refused", *ROWWISE, mistake)
