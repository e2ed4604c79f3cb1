"""The operators that PyTorch refuses in half, in every way that float32 can call them."""

import functools

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

import halfwise as hw
from benchmarks.audit import peak_allocated
from halfwise._accelerate import pieces
from tests.accelerate.differential import outcome
from tests.accelerate.samples import databases
from tests.coverage.calls import both_passes, check, chosen, gradients, in_dtype, of_sample, tensors
from tests.coverage.test_everything import HAS_OWN_TOLERANCE, IS_FULL, ROUNDS_FIRST, SKIPPED, about

pytestmark = pytest.mark.filterwarnings("ignore")

SHARES = 4


@functools.cache
def refused():
    def lacks_half(info):
        forward, backward = info.supported_dtypes("cpu"), info.supported_backward_dtypes("cpu")
        halves = {torch.bfloat16, torch.float16}
        is_new = not halves <= set(forward) or (info.supports_autograd and not halves <= set(backward))
        return torch.float32 in forward and is_new and not info.name.startswith("special.")

    partly = ("linalg.norm", "linalg.matrix_norm", "linalg.matrix_power")
    return [
        info
        for info in databases()[0]
        if (lacks_half(info) or info.name in partly) and info.full_name not in SKIPPED
    ]


def _floats(function, arguments):
    """The call as a function of its differentiable tensors, and those."""
    leaves, structure = tree_flatten(arguments)
    places = [place for place, x in enumerate(leaves) if getattr(x, "requires_grad", False)]

    def of_floats(*given):
        changed = dict(zip(places, given, strict=True))
        results = function(
            *tree_unflatten([changed.get(place, x) for place, x in enumerate(leaves)], structure)
        )
        return tuple(
            y.abs() if y.is_complex() else y
            for y in tensors(results)
            if y.is_floating_point() or y.is_complex()
        )

    return of_floats, tuple(leaves[place].detach() for place in places)


def in_inference(function, arguments, dtype, held_by):
    with torch.inference_mode():
        return [y.to_dense() for y in tensors(function(*in_dtype(arguments, dtype, held_by)))]


def into_out(function, arguments, dtype, held_by):
    first, others, keywords = tree_map(
        lambda x: x.detach() if torch.is_tensor(x) else x, in_dtype(arguments, dtype, held_by)
    )
    outs = [y.new_empty(0) for y in tensors(function(first, others, keywords))]
    results = function(first, others, keywords | {"out": tuple(outs) if outs[1:] else outs[0]})
    assert list(map(id, tensors(results))) == list(map(id, outs))
    return outs


def second_derivatives(function, arguments, dtype, held_by):
    arguments = in_dtype(arguments, dtype, held_by)
    results = [y for y in tensors(function(*arguments)) if not y.is_complex()]  # `abs` would round its slope
    return tensors(gradients(gradients(results, arguments, held_by, create_graph=True), arguments, held_by))


def by_vjp(function, arguments, dtype, held_by):
    of_floats, inputs = _floats(function, in_dtype(arguments, dtype, held_by))
    results, backward = torch.func.vjp(of_floats, *inputs)
    return tensors(backward(tuple(map(torch.ones_like, results))))


def by_jvp(function, arguments, dtype, held_by):
    of_floats, inputs = _floats(function, in_dtype(arguments, dtype, held_by))
    return [y.to(dtype) for y in torch.func.jvp(of_floats, inputs, inputs)[1]]


def by_vmap(function, arguments, dtype, held_by):
    of_floats, inputs = _floats(function, in_dtype(arguments, dtype, held_by))
    results = torch.vmap(of_floats, randomness="same")(*(torch.stack([x, x]) for x in inputs))
    return [y.to(dtype) for y in results]


def compiled(backend):
    def run(function, arguments, dtype, held_by):
        torch.compiler.reset()
        # Without `enable()`, only the eager call is needed, to tell that PyTorch refuses it.
        is_compiled = hw.is_enabled() or dtype is torch.float32
        chosen_backend = backend if hw.is_enabled() else "aot_eager"
        return both_passes(
            torch.compile(function, backend=chosen_backend) if is_compiled else function,
            arguments,
            dtype,
            held_by,
        )

    return run


FORMS = {
    "inference": in_inference,
    "out": into_out,
    "second derivatives": second_derivatives,
    "vjp": by_vjp,
    "jvp": by_jvp,
    "vmap": by_vmap,
    "halfwise": compiled("halfwise"),
    "inductor": compiled("inductor"),
}


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("form", FORMS)
def test_forms(form, share):
    infos, count, new = refused()[share::SHARES], 3 if IS_FULL else 2, 0
    if form in ("halfwise", "inductor"):
        infos, count = infos if IS_FULL else infos[share :: 4 if form == "halfwise" else 16], 1
    for number, info in enumerate(infos):
        dtype = (torch.bfloat16, torch.float16)[number % 2]
        samples = info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd)
        # A compiler fuses float32 steps in its own way, and draws its own random numbers.
        compares = not info.name.startswith(HAS_OWN_TOLERANCE + ROUNDS_FIRST) and "rrelu" not in info.name
        for sample in chosen(
            (each for each in samples if all(x.numel() for x in tensors(each.input))), count
        ):
            with about(info.full_name, form, sample.summary(), dtype):
                new += check(*of_sample(info, sample), dtype, compares, FORMS[form])
    assert new


def _batched(x):
    return torch.stack([x.detach()] * 5) if torch.is_tensor(x) and x.layout is torch.strided else x


@pytest.mark.parametrize("share", range(SHARES))
def test_pieces_give_what_the_whole_batch_gives(share, monkeypatch, set_threads):
    set_threads(2)
    joined, counted = pieces.joined, []
    monkeypatch.setattr(
        pieces, "joined", lambda *arguments: counted.append(joined(*arguments)) or counted[-1]
    )
    for info in refused()[share::SHARES]:
        # The pieces of a backward pass, too.
        for sample in chosen(
            info.sample_inputs("cpu", torch.float32, "pool" in info.name or "_aa" in info.name), 12
        ):
            function, given = of_sample(info, sample)
            for arguments in (given, tree_map(_batched, given)):
                found = []
                for elements in (1 << 40, 1):
                    monkeypatch.setattr(pieces, "ELEMENTS", elements)
                    with hw.enable():
                        call = functools.partial(both_passes, function, arguments, *[torch.float16] * 2)
                        found.append(outcome(call))
                with about(info.full_name, sample.summary()):
                    if isinstance(found[0], Exception):
                        assert str(found[0]) == str(found[1])
                    else:
                        torch.testing.assert_close(*found, equal_nan=True, atol=1e-3, rtol=1e-3)
                        layouts = (
                            [
                                [n > 1 and step for n, step in zip(y.shape, y.stride(), strict=True)]
                                for y in each
                                if y.layout is torch.strided and y.numel()
                            ]
                            for each in found
                        )
                        assert next(layouts) == next(layouts)
    assert any(each is not None for each in counted)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (torch.linalg.inv, (16384, 16, 16)),
        (torch.fft.rfft, (5000, 1024)),
        (lambda x: x.quantile(0.5, -1), (4096, 1024)),
    ],
)
def test_a_batch_takes_less_memory_than_in_float32(function, shape, set_threads):
    set_threads(2)
    single = torch.randn(shape) + (torch.eye(16) * 9 if len(shape) == 3 else 0)
    with hw.enable():
        ours, theirs = (
            x.nbytes + peak_allocated(functools.partial(function, x))[1] for x in (single.bfloat16(), single)
        )
    assert ours <= theirs
