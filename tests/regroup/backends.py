"""Ways to reach regroup's back ends: directly, with a plan, or through FBGEMM's table."""

import torch

import halfwise as hw
from halfwise._backends import regroup as backend
from halfwise._regroup_plan import parse
from tests.oracle import assert_same_bits
from tests.regroup.oracle import shuffled, sliced
from tests.tensors import OTHER_HALF, every_value, random_bits

# Every width of move, with and without a step back, for the widest vectors and the narrowest elements.
REMAINDERS = shuffled([[*range(1, 70)], [127, 128, 129, 255, 256, 257, 513]], repeats=30)


def plan_of(spec):
    return parse(hw.nn.Regroup(*spec)._plan)


def fill(run, values, plan, dtype, key_dim=1, place=lambda x: x):
    """The results of a back end, written over a pattern that shows any element it skips."""
    batch = values[0].shape[0]
    outputs = [
        random_bits((batch, width) if key_dim else (width, batch), dtype) for width in plan.output_widths
    ]
    outputs = [place(output) for output in outputs]
    run([place(value if key_dim else value.T) for value in values], outputs, plan, key_dim)
    return [(output if key_dim else output.T).cpu() for output in outputs]


def check_conversions(dtype, place, lengths):
    """`lengths` cut one input of 8,192 columns and one of three times that."""
    ordered = every_value(dtype).double()
    ties = ((ordered + ordered.roll(1)) / 2).float()
    near = torch.cat([ties, *(ties.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf))])
    values = [every_value(OTHER_HALF[dtype]).view(8, -1), near.view(8, -1)]
    spec = shuffled(lengths)
    outputs = fill(backend.regroup, values, plan_of(spec), dtype, place=place)
    expected = sliced([value.to(dtype) for value in values], *spec)
    for output, wanted in zip(outputs, expected, strict=True):
        assert_same_bits(output, wanted)


def by_table(values, *spec):
    table = hw.compat.fbgemm.kt_regroup_arguments(values[0], *spec)
    return hw.compat.fbgemm.permute_multi_embedding(values, *table)
