"""Two processes, with DDP and with FSDP2."""

import pytest

from tests.fresh import run

PROGRAM = """
import sys, torch, halfwise as hw
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(301, 301, bias=False).bfloat16()
torch.nn.init.ones_(model.weight)
if sys.argv[1] == "ddp":
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
else:
    wrapped = fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
hw.enable()
for optimizer in (hw.optim.AdamW, torch.optim.AdamW):
    optimizer = optimizer(wrapped.parameters(), 1e-4, weight_decay=0)
    for step in range(10):
        optimizer.zero_grad()
        wrapped(torch.full((2, 301), 1.0 + dist.get_rank()).bfloat16()).sum().backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
weight = model.weight.detach() if sys.argv[1] == "ddp" else model.weight.full_tensor().detach()
dist.all_gather(both := [torch.empty_like(weight) for _ in range(2)], weight)
assert torch.equal(*both)
assert abs(weight.float().mean() - 0.998) < 1e-4, weight.float().mean()
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_replicas_stay_alike_and_learn(kind, tmp_path):
    (script := tmp_path / "train.py").write_text(PROGRAM + "print('learned')")
    output = run("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", script, kind)
    assert output.stdout.count("learned") == 2
