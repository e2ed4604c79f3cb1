"""Run with and without `--report`. It prints all that watching could disturb."""

import threading

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        print(function.__name__)
        return function(*args, **kwargs or {})


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        print(operator)
        return operator(*args, **kwargs or {})


def with_numbers(x):
    """0.1 is not rounded to bfloat16 on the way, and does not promote a 0-d tensor."""
    return [
        y.tolist() for y in (x * 0.1, 1 - x, x / 3, x // 0.3, x % 0.3, x**2, x.sum() + 0.1, x.long() * 0.5)
    ]


def backend(graph, inputs):
    print("compiled", [str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


torch.manual_seed(0)
x = torch.randn(2, 4, 8).bfloat16()
print(with_numbers(x))
with torch.inference_mode():
    print(with_numbers(x))
leaf = x.clone().requires_grad_()
print(torch.autograd.grad((1 - leaf * 0.1 / 3).square().sum(), leaf)[0].tolist())
if hasattr(torch.jit, "trace"):
    print(torch.jit.trace(lambda x: x * 0.1, x)(x).tolist())
with Functions():
    x * 0.1
with Operators():
    (x * 0.1).softmax(0)
print(torch.func.vmap(torch.func.grad(lambda row: (row * 0.1).sin().sum()))(x).tolist())
thread = threading.Thread(target=lambda: print(with_numbers(x)))
thread.start()
thread.join()

for wrong in (lambda: x + x.mT, lambda: x.sum(7), lambda: torch.fft.fft(x)):
    try:
        wrong()
    except Exception as error:
        print(repr(error))

attention = torch.nn.MultiheadAttention(8, 2, batch_first=True).bfloat16().eval()
with torch.no_grad(), torch.profiler.profile() as profile:
    print(attention(x, x, x)[0].tolist())
print([event.name for event in profile.events() if event.name.startswith("aten::") and not event.cpu_parent])

compiled = torch.compile(
    lambda x: (x * 0.1 + x.shape[0]).relu(), backend=backend, fullgraph=True, dynamic=True
)
for rows in (3, 5):
    leaf = torch.randn(rows, 2).bfloat16().requires_grad_()
    compiled(leaf).sum().backward()
    print(leaf.grad.tolist())

x.sum(7)  # the program ends in an exception
