"""Code that breaks in reduced precision. In each case, the line at fault ends in `# cause`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Fault(NamedTuple):
    build: object  # returns the target and its arguments
    kind: str
    op: str
    mode: str
    phase: str
    severity: str
    module: str
    options: dict


FAULTS = {}


def fault(kind, op, mode, phase="forward", severity="error", module="", **options):
    def register(build):
        FAULTS[build.__name__] = Fault(build, kind, op, mode, phase, severity, module, options)

    return register


@fault("unsupported", "aten.special_bessel_j0", "bfloat16")
def no_half_kernel():
    return lambda x: torch.special.bessel_j0(x + 1) * 2, torch.randn(8)  # cause


@fault("unsupported", "aten.linalg_cholesky_ex", "float16")
def no_half_factorisation():
    def target(x):
        gram = x @ x.T + torch.eye(4, dtype=x.dtype)
        return torch.linalg.cholesky(gram)  # cause

    return target, torch.randn(4, 4)


class Trigamma(torch.autograd.Function):
    """Its derivative is zeta, for which PyTorch has no half kernel."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.polygamma(1, x)

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad * torch.special.zeta(3, *ctx.saved_tensors)


@fault("unsupported", "aten.special_zeta", "float16", "backward")
def no_half_derivative():
    def target(x):
        y = Trigamma.apply(x)  # cause
        return y.tanh()

    return target, torch.rand(8) + 1


@fault("unsupported", "aten.view", "bfloat16")
def reads_float32_bits():
    def target(x):
        bits = x.detach().view(torch.int32)  # cause
        return x * ((bits >> 23) & 0xFF)

    return target, torch.randn(4, 8)


@fault("unsupported", "aten.view", "float16")
def reads_float32_bits_silently():
    def target(x):
        bits = x.detach().view(torch.int32)  # cause
        return (0x5F3759DF - (bits >> 1)).view(torch.float32)

    return target, torch.rand(4, 8) + 1


@torch.library.custom_op("checker_tests::double_raw", mutates_args=())
def double_raw(x: torch.Tensor) -> torch.Tensor:
    result = x.clone()
    result.view(torch.float32).mul_(2)
    return result


@fault("unsupported", "checker_tests.double_raw", "bfloat16")
def operator_assumes_float32():
    return lambda x: double_raw(x) + 1, torch.randn(64)  # cause


@fault("unsupported", "target", "float16")
def demands_float32():
    def target(x):
        if x.dtype != torch.float32:
            raise TypeError(f"expected float32, but got {x.dtype}")  # cause
        return x.exp()

    return target, torch.randn(8)


@fault("unsupported", "torch.Tensor.numpy", "bfloat16")
def goes_through_numpy():
    return lambda x: x * float(x.detach().numpy().max()), torch.randn(8)  # cause


@fault("unsupported", "torch.nn.functional.binary_cross_entropy", "cuda-autocast-float16")
def refused_by_cuda_autocast():
    labels = torch.rand(8)
    return lambda x: F.binary_cross_entropy(x.sigmoid(), labels), torch.randn(8)  # cause


@fault("dtype-mismatch", "aten.index_put_", "autocast-bfloat16", module="0")
def written_by_index():
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.expert = nn.Linear(8, 8)

        def forward(self, x):
            result, rows = torch.zeros_like(x), torch.tensor([0, 2])
            result[rows] = self.expert(x[rows])  # cause
            return result

    return nn.Sequential(Router()), torch.randn(4, 8)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad


@fault("dtype-mismatch", "aten.mm", "autocast-float16", "backward")
def backward_mixes_dtypes():
    def target(x, weight):
        y = Product.apply(x, weight)  # cause
        return y.relu()

    return target, (torch.randn(4, 8), torch.randn(8, 8))


@fault("dtype-mismatch", "aten.mm", "bfloat16")
def pinned_operand():
    return lambda x: x.softmax(-1, dtype=torch.float32) @ x, torch.randn(8, 8)  # cause


@fault("dtype-mismatch", "torch.nn.functional.scaled_dot_product_attention", "float16")
def pinned_query():
    return lambda x: F.scaled_dot_product_attention(x.float(), x, x), torch.randn(1, 2, 4, 8)  # cause


class DefaultAutocastInBackward(Product):
    @staticmethod
    def backward(ctx, grad):
        with torch.autocast(grad.device.type):
            return Product.backward(ctx, grad)


@fault("autocast", "aten._to_copy", "cuda-autocast-bfloat16", "backward")
def backward_in_the_other_half():
    def target(x, weight):
        return DefaultAutocastInBackward.apply(x, weight)  # cause

    return target, (torch.randn(4, 8), torch.randn(8, 8))


@torch.library.custom_op("checker_tests::fused", mutates_args=())
def fused(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() @ weight.numpy()).relu()


@fault("autocast", "checker_tests.fused", "autocast-bfloat16", severity="note", backward=False)
def fused_operator_ignores_autocast():
    return lambda x: fused(x, x), torch.randn(8, 8)  # cause


@fault("autocast", "aten.mm", "autocast-bfloat16", severity="note")
def stays_in_float32():
    def target(x):
        with torch.autocast("cpu", enabled=False):
            return x @ x  # cause

    return target, torch.randn(8, 8)


@fault("autocast", "aten._to_copy", "autocast-bfloat16", severity="note")
def pins_float16():
    def target(x):
        with torch.autocast("cpu", torch.float16):
            return x @ x  # cause

    return target, torch.randn(8, 8)


@fault("overflow", "aten.masked_fill", "float16")
def filled_mask():
    def target(x):
        scores = x.masked_fill(torch.ones(8, 8).triu(1).bool(), -1e9)  # cause
        return scores.softmax(-1)

    return target, torch.randn(8, 8)


@fault("overflow", "aten.mul", "float16", half_default=True)
def added_mask():
    def target(x):
        mask = torch.ones(8, 8).triu(1) * -1e9  # cause
        return (x + mask).softmax(-1)

    return target, torch.randn(8, 8)


@fault("overflow", "aten.add", "float16")
def mask_as_an_input():
    return lambda x, mask: (x + mask).softmax(-1), (torch.randn(8, 8), torch.eye(8) * -1e9)  # cause


@fault("overflow", "torch.tensor", "float16")
def large_constant():
    def target(x):
        floor = torch.tensor(-1e9, dtype=x.dtype)  # cause
        return x.where(x > 0, floor).softmax(-1)

    return target, torch.randn(8, 8)


@fault("overflow", "aten.pow", "float16", module="1")
def rms_norm_returns_zero():
    class Norm(nn.Module):
        def forward(self, x):
            square = x.pow(2).mean(-1, keepdim=True)  # cause
            return x * torch.rsqrt(square + 1e-6)

    return nn.Sequential(nn.Identity(), Norm(), nn.Linear(64, 4)), 300 + torch.randn(4, 64)


@fault("overflow", "aten.i0", "bfloat16")
def true_value_fits():
    return lambda x: torch.i0(x).log(), torch.tensor([1.0, 90.0])  # cause


@fault("overflow", "aten.exp", "autocast-float16")
def naive_softmax():
    def target(x):
        weights = (x @ x.T).exp()  # cause
        return weights / weights.sum(-1, keepdim=True)

    return target, torch.randn(8, 16)


@fault("overflow", "aten.mul_", "float16")
def overflow_in_place_through_a_view():
    def target(x):
        x = x.clone()
        x[:, :2].mul_(1e4)  # cause
        return x.log().clamp(max=20)

    return target, 10 + torch.randn(4, 8)


@fault("overflow", "aten.mm", "autocast-float16", "backward", loss_fn=torch.sum, loss_scale=2.0**14)
def loss_scale_too_large():
    def target(x, weight):
        y = x @ weight  # cause
        return y.float()

    return target, (torch.rand(64, 8), torch.rand(8, 2) / 8)


@fault("underflow", "aten.clamp_min", "float16")
def normalize_a_zero_row():
    return lambda x: F.normalize(x * 2, dim=1), torch.randn(4, 8).index_fill(0, torch.tensor(1), 0)  # cause


@fault("underflow", "aten.add", "float16")
def epsilon_vanishes():
    def target(p):
        safe = p + 1e-10  # cause
        return -(p * safe.log()).sum(-1)

    return target, torch.eye(4)


@fault("underflow", "aten._softmax", "float16")
def log_of_softmax():
    def target(x):
        p = x.softmax(-1)  # cause
        return p.log()

    return target, torch.tensor([[0.0, 25.0], [1.0, 2.0]])


@fault("underflow", "aten.mul", "float16", "backward")
def gradients_flushed():
    def target(x):
        y = x.tanh() * 1e-4  # cause
        return (y + x.detach()).tanh() * 1e-4

    return target, torch.randn(64)


@fault("underflow", "aten._to_copy", "autocast-float16", "backward")
def gradients_flushed_without_a_scale():
    def target(x, weight):
        y = (x @ weight).float()  # cause
        return y.square().mean() * 1e-7

    return target, (torch.randn(16, 8), torch.randn(8, 8))


@fault("nan", "aten.acos", "bfloat16", backward=False)
def angle_to_itself():
    def target(x):
        unit = x / x.norm(dim=-1, keepdim=True)
        cosine = (unit * unit).sum(-1) * 0.9999
        return cosine.acos()  # cause

    return target, torch.randn(256, 3)


@fault("nan", "aten.atanh", "float16")
def rounded_onto_a_pole():
    return lambda x: x.clamp(max=0.9999).atanh() - 1, torch.tensor([0.5, 2.0])  # cause


@fault("precision", "aten.cos", "bfloat16")
def rotary_positions():
    def target(x):
        angles = torch.outer(
            torch.arange(2048, dtype=x.dtype), 1e4 ** -(torch.arange(16, dtype=x.dtype) / 16)
        )
        return x * angles.cos()  # cause

    return target, torch.randn(2048, 16)


@fault("precision", "aten.add", "bfloat16", backward=False)
def running_sum_stalls():
    def target(x):
        total = x.new_zeros(())
        for term in x:
            total = total + term  # cause
        return total

    return target, torch.rand(4096)


@fault("precision", "aten.lerp_", "bfloat16", backward=False)
def moving_average_stalls():
    def target(average, x):
        for _ in range(200):
            average.lerp_(x, 0.001)  # cause
        return average

    return target, (1 + torch.rand(32) / 4, torch.full((32,), 3.0))


@fault("precision", "aten.native_layer_norm_backward", "bfloat16", "backward", module="LayerNorm")
def layer_norm_over_many_rows():
    norm = nn.LayerNorm(64)
    return lambda x: norm(x), torch.randn(2048, 64)  # cause


@fault("precision", "aten.embedding_dense_backward", "bfloat16", "backward", loss_fn=torch.sum)
def embedding_of_one_token():
    return lambda table, ids: F.embedding(ids, table), (torch.randn(4, 8), torch.zeros(2000).long())  # cause


@fault("precision", "aten.mm", "bf32")
def distances_by_a_product():
    def target(x, y):
        products = x @ y.T  # cause
        return x.square().sum(1, keepdim=True) + y.square().sum(1) - 2 * products

    return target, (100 + torch.randn(32, 8), 100 + torch.randn(32, 8))


@fault("precision", "aten._euclidean_dist", "bf32")
def nearest_centre_as_an_index():
    def target(points, centres):
        return torch.cdist(points, centres).argmin(1)  # cause

    return target, (100 + torch.randn(64, 8), 100 + torch.randn(32, 8))


@fault("precision", "aten._euclidean_dist", "bf32")
def nearest_centre_chooses_a_row():
    def target(points, centres, table):
        return table[torch.cdist(points, centres).argmin(1)]  # cause

    return target, (100 + torch.randn(64, 8), 100 + torch.randn(32, 8), torch.randn(32, 4))


@fault("precision", "aten.sub", "bfloat16")
def one_row_with_an_offset():
    def target(x):
        centred = x - x.mean(-1, keepdim=True)  # cause
        return F.silu(centred) * 2

    x = torch.randn(4096, 32)
    x[5] += 300
    return target, x


@fault("precision", "aten.index_put_", "bfloat16")
def one_large_segment():
    segments = torch.cat([torch.zeros(2048).long(), torch.arange(2048)])

    def target(x):
        sums = x.new_zeros(2048, 8).index_put_((segments,), x, accumulate=True)  # cause
        return sums / segments.bincount()[:, None]

    return target, torch.rand(4096, 8)


@fault("precision", "aten.embedding_dense_backward", "bfloat16", "backward")
def embedding_of_few_tokens():
    ids = torch.randint(4, (8192,))
    return lambda table: F.embedding(ids, table), torch.randn(4, 16)  # cause


@fault("precision", "aten.addbmm", "bfloat16", backward=False)
def sum_of_many_products():
    return lambda a, b: torch.addbmm(a.new_zeros(4, 4), a, b), tuple(torch.rand(2, 1024, 4, 4))  # cause


@fault("underflow", "aten._softmax", "float16")
def log_of_a_softmax_fails_in_both_passes():
    return lambda x: x.softmax(-1).log(), 6 * torch.randn(8, 100)  # cause


@fault("precision", "aten._euclidean_dist", "bf32")
def stock_distances():
    return lambda x, y: torch.cdist(x, y), (100 + torch.randn(32, 8), 100 + torch.randn(32, 8))  # cause


@fault("precision", "aten.sub", "float16")
def variance_in_one_pass():
    def target(x):
        variance = x.square().mean(-1) - x.mean(-1).square()  # cause
        return variance.sqrt()

    return target, 100 + torch.randn(16, 256)


@fault("precision", "aten.rsub", "bfloat16", backward=False)
def one_minus_a_sigmoid():
    def target(x):
        rest = 1 - x.sigmoid()  # cause
        return rest.log()

    return target, torch.linspace(-8, 8, 32)


@fault("precision", "aten.sub", "bfloat16")
def finite_difference():
    return lambda x: (torch.sin(x + 1e-2) - torch.sin(x)) * 100, torch.rand(64)  # cause


@fault("precision", "aten.sub", "bfloat16")
def one_row_cancels():
    def target(x):
        return x.square().mean(-1) - x.mean(-1).square()  # cause

    return target, torch.cat([torch.randn(31, 64), 100 + torch.randn(1, 64)])


@fault("precision", "aten.cos", "float16")
def sine_and_cosine_of_one_angle():
    def target(steps):
        angles = steps[:, None] * torch.rand(16, dtype=steps.dtype)
        cosine = angles.cos()  # cause
        return cosine, angles.sin()

    return target, torch.arange(0.0, 2000, 7)


@fault("precision", "aten._to_copy", "bfloat16")
def indices_held_in_half():
    return lambda x: x[torch.arange(600, dtype=x.dtype).long()], torch.randn(1000)  # cause


class RawRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = x.clone()
        result.view(torch.uint8).numpy().view("float32")[:] **= 0.5
        return result


@fault("unsupported", "RawRoot", "bfloat16", backward=False)
def function_assumes_float32():
    return lambda x: RawRoot.apply(x + 1), 9 * torch.rand(64)  # cause


class Excess(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x / 2  # nearly x - log(1 + x)

    @staticmethod
    def backward(ctx, grad):
        return grad - grad / (1 + ctx.saved_tensors[0])


@fault("precision", "aten.sub", "bfloat16", "backward")
def custom_backward_cancels():
    return lambda x: Excess.apply(x), torch.rand(64) / 200  # cause


@torch.library.custom_op("checker_tests::rms_norm", mutates_args=())
def rms_norm(x: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True))


@fault("overflow", "checker_tests.rms_norm", "float16", backward=False)
def overflow_inside_an_operator():
    return lambda x: rms_norm(x) + 1, 300 + torch.randn(4, 64)  # cause


@fault("precision", "aten.add", "bfloat16", phase="backward", loss_fn=torch.sum)
def a_weight_that_a_loop_uses_at_every_step():
    def target(x, weight):
        return torch.stack([row * weight for row in x])  # cause

    return target, (torch.ones(400, 2), torch.ones(2, requires_grad=True))


@fault("dtype-mismatch", "aten.addmm", "float16", module="Linear")
def a_new_tensor_has_the_default_dtype():
    linear = nn.Linear(8, 8)
    return lambda x: linear(x + torch.ones(4, 8)), torch.randn(4, 8)  # cause


@fault("autocast", "aten.mm", "autocast-bfloat16")
def a_weight_changes_inside_the_block():
    def target(x, weight):
        first = x @ weight
        with torch.no_grad():
            weight += 1
        return first.detach() + x @ weight  # cause

    return target, (torch.randn(4, 8), nn.Parameter(torch.randn(8, 8)))


@fault("precision", "aten.add", "cuda-autocast-bfloat16", "backward", loss_fn=torch.sum)
def a_cached_weight_is_used_at_every_step():
    def target(x, weight):
        return torch.stack([row @ weight for row in x])  # cause

    return target, (torch.ones(400, 1, 2), nn.Parameter(torch.ones(2, 2)))


@fault("overflow", "aten._to_copy", "cuda-autocast-bfloat16", module="RNN", backward=False)
def cudnn_runs_recurrent_layers_in_float16():
    layer = nn.RNN(4, 4, nonlinearity="relu")
    return lambda x: layer(x)[0], 1e5 * torch.rand(3, 2, 4)  # cause


@fault("precision", "aten.sigmoid", "bfloat16")
def ranked_after_a_sigmoid():
    return lambda logits: logits.sigmoid().argsort(descending=True), torch.tensor([7.0, 8, 9, 10])  # cause


@fault("precision", "aten.sigmoid", "bfloat16")
def a_few_confident_detections_tie():
    logits = torch.cat([torch.linspace(7, 11, 8), torch.randn(500) - 2])
    return lambda logits: logits.sigmoid().topk(3).indices.tolist(), logits  # cause


@fault("precision", "aten.addmm", "bfloat16", module="Linear")
def a_rerankers_scores_tie():
    head = nn.Linear(16, 1)
    head.bias.data.fill_(-11)
    passages = torch.randn(24, 16) / 6
    passages[0] = 40 * head.weight.detach()[0]  # the one that is relevant
    return lambda x: head(x), passages  # cause


@fault("precision", "aten.add", "bfloat16")
def a_router_with_a_large_bias():
    def target(x, experts):
        scores = x + 512  # cause
        return experts[scores.topk(2).indices].sum(1)

    return target, (torch.randn(32, 8), torch.randn(8, 16))


@fault("precision", "aten.mul", "bfloat16")
def timesteps_from_a_fraction():
    return lambda t: (t * 1000).long(), torch.rand(64)  # cause


@fault("precision", "aten.add", "bfloat16")
def a_small_signal_on_an_offset():
    def target(anomaly):
        kelvin = anomaly + 288  # cause
        return kelvin * 2

    return target, torch.randn(8, 32)


@fault("precision", "aten.add", "bfloat16")
def a_small_step_from_a_large_state():
    return lambda state: state + 1e-3 * state.sin(), 10 * torch.randn(8, 32)  # cause


@fault("underflow", "aten.pow", "float16", backward=False)
def one_quiet_sample():
    def target(x):
        power = x.pow(2).mean(-1, keepdim=True)  # cause
        return x * torch.rsqrt(power)

    x = torch.randn(4096, 32)
    x[7] *= 2.8e-4 / x[7].square().mean().sqrt()
    return target, x


@fault("precision", "aten.embedding_dense_backward", "bfloat16", "backward", loss_fn=torch.sum)
def one_frequent_token_among_many():
    ids = torch.cat([torch.zeros(400).long(), torch.arange(1, 4000).repeat(40)])
    return lambda table: F.embedding(ids, table), torch.randn(4000, 2)  # cause


@fault("precision", "aten.grid_sampler_2d_backward", "bfloat16", "backward")
def sampling_positions():
    image, grid = torch.randn(1, 3, 16, 16), 2 * torch.rand(1, 16, 16, 2) - 1
    return lambda x, at: F.grid_sample(x, at, align_corners=False), (image, grid)  # cause


@fault("precision", "aten.mm", "bfloat16", "backward")
def a_cast_that_cuts_the_graph():
    def target(x, weight):
        return x @ (weight if x.itemsize > 2 else weight.data)  # cause

    return target, (torch.randn(4, 8), torch.randn(8, 8))


@fault("precision", "aten._to_copy", "bfloat16", backward=False)
def a_timestep_passes_through_half():
    def target(x, steps):
        rounded = steps.to(x.dtype)  # cause
        angles = rounded.float()[:, None] * torch.logspace(0, -2, 16)
        return x + angles.sin().to(x.dtype)

    return target, (torch.randn(3, 16), torch.tensor([937, 833, 750]))


@fault("nan", "aten.log1p", "bfloat16")
def a_clamp_below_one_does_nothing():
    def target(logits):
        survival = torch.log1p(-logits.sigmoid().clamp(max=1 - 1e-6))  # cause
        return -survival.detach().mean(-1)

    return target, torch.tensor([[-2.0, 9.0], [0.5, -1.0]])


@fault("overflow", "aten.prod", "float16")
def the_areas_of_boxes():
    def target(sides):
        areas = sides.prod(-1)  # cause
        return areas / areas.amax()

    return target, 200 + 400 * torch.rand(8, 2)


@fault("precision", "aten.sub", "bfloat16")
def a_ratio_of_two_policies():
    def target(new, old):
        return (new.sum(-1) - old.sum(-1)).exp()  # cause

    old = -5 * torch.rand(16, 64)
    return target, (old + torch.randn(16, 64) / 50, old)


@fault("precision", "aten.add", "bfloat16")
def small_offsets_from_box_corners():
    def target(offsets):
        boxes = offsets + offsets.new_tensor([1000, 2000, 500, 700])  # cause
        return torch.cat([boxes, boxes]) * 2

    return target, torch.randn(64, 4)
