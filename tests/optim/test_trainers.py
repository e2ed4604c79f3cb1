"""Under Transformers' `Trainer` and Lightning, and in the example. Each update is far below half an ulp."""

from pathlib import Path

import lightning
import pytest
import torch
import transformers

import halfwise as hw
from tests.fresh import run

STEPS, RATE = 20, 1e-4
ROWS = torch.ones(STEPS, 200)


def layer():
    linear = torch.nn.Linear(200, 200, bias=False)
    torch.nn.init.ones_(linear.weight)
    return linear


def assert_every_step_arrived(linear, dtype):
    assert linear.weight.dtype is dtype
    assert 1 - linear.weight.double().mean().item() == pytest.approx(STEPS * RATE, rel=0.05)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = layer()

    def forward(self, x):
        return {"loss": self.linear(x.bfloat16()).mean()}


def trainer(folder, **options):
    settings = {"max_steps": STEPS, "save_steps": STEPS // 2, "per_device_train_batch_size": 1}
    settings |= {"learning_rate": RATE, "lr_scheduler_type": "constant", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **settings)
    rows = [{"x": row} for row in ROWS]
    return transformers.Trainer(Model().bfloat16(), arguments, train_dataset=rows, **options)


def test_the_trainer_learns_and_resumes(tmp_path):
    whole, resumed = (
        trainer(tmp_path, optimizer_cls_and_kwargs=(hw.optim.AdamW, {"lr": RATE})) for _ in range(2)
    )
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{STEPS // 2}"))
    assert_every_step_arrived(whole.model.linear, torch.bfloat16)
    assert torch.equal(resumed.model.linear.weight, whole.model.linear.weight)


def test_an_unmodified_trainer_learns_under_enable(tmp_path):
    with hw.enable():
        (unmodified := trainer(tmp_path)).train()
    assert_every_step_arrived(unmodified.model.linear, torch.bfloat16)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = layer()

    def training_step(self, batch):
        return self.linear(batch).mean()

    def configure_optimizers(self):
        return hw.optim.AdamW(self.parameters(), RATE, weight_decay=0)


@pytest.mark.parametrize(("precision", "half"), [("bf16-true", torch.bfloat16), ("16-true", torch.float16)])
def test_lightning(precision, half):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    module, batches = Module(), torch.utils.data.DataLoader(ROWS)
    lightning.Trainer(accelerator="cpu", precision=precision, max_epochs=1, **quiet).fit(module, batches)
    assert_every_step_arrived(module.linear, half)


def test_the_example(tmp_path):
    example, plot = Path(__file__).parents[2] / "examples" / "finetune.py", tmp_path / "loss.png"
    output = run(example, "--steps", "3", "--plot", plot).stdout
    float32, stock, ours = (float(line.split()[-1]) for line in output.splitlines() if "fell by" in line)
    assert stock < float32 / 2 < ours
    assert plot.read_bytes().startswith(b"\x89PNG")
