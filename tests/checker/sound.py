"""Code that survives reduced precision, much of it in ways that look like faults."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from tests.checker.faulty import Product

SOUND = {}


def sound(build):
    SOUND[build.__name__] = build


def mlp(activation, depth=4, width=64):
    return nn.Sequential(*(each for _ in range(depth) for each in (nn.Linear(width, width), activation())))


@sound
def straight_through_quantiser():
    return lambda x: x + ((32 * x).round() / 32 - x).detach(), torch.randn(64, 64)


@sound
def quantiser_that_flips_in_one_row():
    return lambda x: ((8 * x).round() / 8 - x).detach() + x, torch.randn(64, 8)


@sound
def elements_that_cancel_by_chance():
    return lambda x, y: (x - y) * (x + y), tuple(torch.randn(2, 20000))


@sound
def short_sum_that_one_term_dominates():
    norm, weights = nn.LayerNorm(64), torch.ones(200, 1)
    weights[0] = 60
    return lambda x: norm(x) * weights, torch.randn(200, 64)


@sound
def relu_mlp():
    return mlp(nn.ReLU), torch.randn(32, 64)


@sound
def saturated_tanh():
    return mlp(nn.Tanh, 2), 10 * torch.randn(32, 64)


@sound
def convolutions_with_batch_norm():
    layers = (
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 4, 3),
    )
    return nn.Sequential(*layers), torch.randn(2, 3, 12, 12)


@sound
def encoder_layer_with_dropout():
    return nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), torch.randn(2, 12, 32)


@sound
def causal_attention():
    qkv = tuple(torch.randn(3, 2, 2, 16, 8))
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), qkv


@sound
def infinite_mask():
    return lambda x: (x @ x.mT / 4 + torch.full_like(x, -math.inf).triu(1)).softmax(-1) @ x, torch.randn(
        16, 16
    )


@sound
def least_value_as_a_mask():
    def target(x):
        mask = x.new_full((16, 16), torch.finfo(x.dtype).min).triu(1)
        return (x @ x.T - 20 + mask + mask).softmax(-1) @ x

    return target, torch.randn(16, 4) / 2


@sound
def log_of_zero():
    return torch.log, torch.tensor([0.0, 0.5, 2.0])


@sound
def shared_nan():
    return torch.sqrt, torch.tensor([-1.0, 0.5, 2.0])


@sound
def noise():
    return lambda x: F.dropout(x, 0.5) + torch.randn_like(x) * torch.rand(64), torch.randn(8, 64)


@sound
def in_place():
    def target(x):
        x.mul_(2).relu_()
        y = torch.empty(3, *x.shape)
        for row in range(3):
            y[row] = x * row
        y[1:, ::2] += 1
        return y.transpose(0, 1).clamp_(max=4)

    return target, torch.randn(8, 16)


@sound
def gradient_that_is_truly_zero():
    return lambda x, shift: (x + shift).softmax(-1), (torch.randn(16, 32), torch.randn(16, 1))


@sound
def constant_output():
    return lambda x: x.softmax(-1).sum(), torch.randn(16, 32)


@sound
def norm_in_float32():
    def target(x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    return target, 300 + torch.randn(4, 64)


@sound
def rotary_positions_in_float32():
    def target(x):
        steps = torch.arange(8, dtype=torch.float32) / 8
        return x * torch.outer(torch.arange(2048, dtype=torch.float32), 1e4**-steps).cos().to(x.dtype)

    return target, torch.randn(2048, 8)


@sound
def long_sums():
    return lambda x: (x.sum(), x.cumsum(0), x.mean(), x.var()), torch.rand(4096)


@sound
def short_running_sum():
    return lambda x: sum(x), torch.randn(24, 16)


@sound
def cross_entropy():
    layer, labels = nn.Linear(32, 10), torch.randint(10, (64,))
    return lambda x: F.cross_entropy(8 * layer(x), labels), torch.randn(64, 32)


@sound
def small_embedding_and_norm():
    return nn.Sequential(nn.Embedding(50, 32), nn.LayerNorm(32), nn.LayerNorm(32)), torch.randint(50, (4, 16))


@sound
def gated_recurrence():
    return nn.GRU(8, 16), torch.randn(6, 2, 8)


@sound
def routing_by_top_k():
    def target(x, experts):
        weights, chosen = x.softmax(-1).topk(2)
        return (weights[..., None] * experts[chosen]).sum(1)

    return target, (torch.randn(64, 8), torch.randn(8, 16))


@sound
def straight_through_rounding():
    return lambda x: x + ((4 * x).round() / 4 - x).detach(), torch.randn(512)


@sound
def checkpoints():
    first, second = mlp(nn.GELU, 1), mlp(nn.SiLU, 1)

    def target(x):
        return checkpoint(second, checkpoint(first, x, use_reentrant=False), use_reentrant=True)

    return target, torch.randn(8, 64)


@sound
def custom_function_that_follows_autocast():
    return hw.amp.autocast_function(Product, cast_inputs="active"), (torch.randn(4, 8), torch.randn(8, 8))


@torch.library.custom_op("checker_tests::gram", mutates_args=())
def gram(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x @ weight) @ weight.T


@sound
def custom_operator_that_relies_on_autocast():
    return lambda x, weight: gram((x @ weight).detach(), weight.detach()), tuple(torch.randn(2, 8, 8))


@sound
def losses_that_a_norm_makes_constant():
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16))
    return lambda x: (model(x).sum(), model(x).float().square().mean()), torch.randn(8, 16)


@sound
def gradient_penalty():
    def target(x, weight):
        return torch.autograd.grad((x @ weight).tanh().sum(), x, create_graph=True)

    return target, (torch.randn(4, 8), torch.randn(8, 8) / 3)


@sound
def mask_as_an_output():
    return lambda x: x.masked_fill(x < 0, torch.finfo(x.dtype).min), torch.randn(16)


@sound
def sorting_many_near_ties():
    return lambda x: ((2 * x).sort().indices, x.view(50, 40).argmax(1), x.sigmoid() > 0.5), torch.randn(2000)


@sound
def scores_that_tie_only_by_chance():
    return lambda x: x.sigmoid(), torch.randn(1000)


@sound
def a_refusal_that_the_target_catches():
    def target(x):
        try:
            return torch.special.bessel_j0(x.detach())
        except RuntimeError:
            return torch.special.bessel_j0(x.detach().float())

    return target, torch.randn(64)


@sound
def a_weight_changes_between_two_blocks():
    def target(x, weight):
        first = x @ weight
        weight.data += 1
        torch.clear_autocast_cache()
        return first.detach() + x @ weight

    return target, (torch.randn(4, 8), nn.Parameter(torch.randn(8, 8)))


@sound
def an_input_that_requires_a_gradient_is_written():
    return torch.relu_, torch.randn(64, requires_grad=True)


@sound
def an_untrained_binary_classifier():
    return nn.Sequential(mlp(nn.ReLU, 4, 32), nn.Linear(32, 1), nn.Sigmoid()), torch.randn(32, 32)


@sound
def means_that_are_nearly_alike():
    return lambda x: (x.logsumexp(-1), x.mean(-1), x + torch.full_like(x, 1e-5)), torch.rand(32, 4096)
