"""Hooks on saved tensors may give back another dtype, layout or memory than a backward kernel was left."""

import functools
import mmap
import tempfile

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import halfwise as hw
from tests.faults.calls import CALLS, HALF, Call, assert_right
from tests.faults.spoilt import with_gaps

pytestmark = [pytest.mark.usefixtures("own_kernels"), pytest.mark.filterwarnings("ignore")]


def read_only(x):
    """As when it is offloaded to a file, and mapped."""
    if not x.numel():
        return x
    with tempfile.TemporaryFile() as file:
        file.write(x.contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return torch.frombuffer(mapped, dtype=x.dtype).view(x.shape)


def attention(**options):
    return Call(functools.partial(F.scaled_dot_product_attention, **options), [(1, 2, 32, 16)] * 3)


LAYERS = {
    **{name: CALLS[name] for name in ("torch.lstm", "torch.gelu", "mlp", "linear activated", "special.i0")},
    "attention": attention(),
    "attention with dropout": attention(dropout_p=0.25),
    "convolution": Call(F.conv1d, [(2, 4, 9), (6, 4, 3)]),
    "layer norm": Call(lambda x, weight: F.layer_norm(x, [8], weight), [(4, 8), (8,)]),
}
HOOKS = {
    "read-only": read_only,
    "gaps": with_gaps,
    # It changes nothing that PyTorch's half layers save, but ours also save float32.
    "narrowed": lambda x: x.half() if x.is_floating_point() else x,
}


def gradients(call, tensors, unpack):
    torch.manual_seed(1)
    leaves = [x.requires_grad_() for x in tensors]
    with hw.enable():
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
            output = tree_leaves(call.function(*leaves))[0]
        return torch.autograd.grad(output, leaves, torch.rand_like(output))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("hook", HOOKS)
def test_the_gradients_are_as_without_the_hook(hook, name):
    call, tensors = LAYERS[name], LAYERS[name].tensors(HALF)
    expected = [x.double() for x in gradients(call, tensors, lambda x: x)]
    assert_right(gradients(call, tensors, HOOKS[hook]), expected)
