"""A user's function: its results are checked, and the derivatives that it lacks come from autograd."""

import contextlib
import uuid

import numpy as np
import torch

from ..tables import in_fresh_thread
from .definition import PATTERNS, Definition, Formula

# Every 61st input is evaluated a second time, at another position. A prime, to meet all kinds of pattern.
_REPEAT_STRIDE = 61


class UserDefinition(Definition):
    def __init__(self, *formulas: Formula) -> None:
        self.label: str = getattr(formulas[0], "__name__", type(formulas[0]).__name__)
        # Never reused, so that a graph saved by one process cannot find another's function.
        super().__init__(f"{self.label}-{uuid.uuid4().hex}", *formulas)

    def evaluate(self, x: torch.Tensor, order: int) -> torch.Tensor:
        on_cpu, is_long = x.cpu(), len(x) > PATTERNS
        return in_fresh_thread(lambda: self._derivative(on_cpu, order), parallel=is_long).to(x.device)

    def _evaluate_for_table(self, x: torch.Tensor, order: int) -> torch.Tensor:
        results = self._derivative(torch.cat([x, x[::_REPEAT_STRIDE]]), order)
        table, repeats = results[: len(x)], results[len(x) :]
        if order == 0:
            # The inputs include NaN, which a reduction spreads to every result.
            if table.isnan().all():
                raise ValueError(f"tabulate: {self.label} gives NaN for every input. Is it elementwise?")
            # A vectorised loop and its scalar remainder may differ, but only slightly or at a few inputs.
            agree = torch.isclose(table[::_REPEAT_STRIDE], repeats, rtol=2.0**-11, atol=0, equal_nan=True)
            if agree.double().mean() < 0.9:
                raise ValueError(
                    f"tabulate: {self.label} gives different results for equal inputs. "
                    "It must be elementwise, and not random."
                )
        return table

    def _derivative(self, x: torch.Tensor, order: int) -> torch.Tensor:
        given = min(order, len(self.formulas) - 1)
        x = x.detach().clone()  # the formula may work in place
        if given < order:
            return self._by_autograd(x.requires_grad_(), given, order)
        result = self._call(given, x)
        if result.requires_grad:
            raise ValueError(
                f"tabulate: {self._describe(given)} depends on a tensor that requires grad, but a table "
                "would neither follow its changes nor give it a gradient. Detach that tensor."
            )
        return result

    def _by_autograd(self, x: torch.Tensor, given: int, order: int) -> torch.Tensor:
        problem = f"tabulate: autograd cannot differentiate {self._describe(given)}"
        remedy = "Write it with differentiable PyTorch operators" + (
            "." if given else ", or pass derivative=."
        )
        try:
            result = self._call(given, x.clone())
        except RuntimeError as error:
            raise RuntimeError(f"{problem} ({error}). {remedy}") from error
        if not result.requires_grad:
            raise RuntimeError(f"{problem}: its result is not connected to its input. {remedy}")
        # Anomaly detection is process-wide, and would stop at the NaN that every table holds.
        checks_nan = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
        with torch.autograd.set_detect_anomaly(True, False) if checks_nan else contextlib.nullcontext():
            for reached in range(given + 1, order + 1):
                if not result.requires_grad:  # the derivative before this one is a constant
                    return torch.zeros_like(result)
                (result,) = torch.autograd.grad(
                    result, x, torch.ones_like(result), create_graph=reached < order, materialize_grads=True
                )
        return result.detach()

    def _call(self, order: int, x: torch.Tensor) -> torch.Tensor:
        shape = x.shape
        result: object = self.formulas[order](x)
        if isinstance(result, np.ndarray):
            result = torch.from_numpy(result.copy())
        if not isinstance(result, torch.Tensor):
            raise TypeError(
                f"tabulate: {self._describe(order)} must return a tensor, not {type(result).__name__}"
            )
        if result.dtype is not torch.float64:
            raise TypeError(
                f"tabulate: {self._describe(order)} must return float64, so that its result is rounded "
                f"once, but it returned {result.dtype}"
            )
        if result.shape != shape:
            raise ValueError(
                f"tabulate: {self._describe(order)} must be elementwise, but it turned shape {list(shape)} "
                f"into {list(result.shape)}"
            )
        return result.cpu()

    def _describe(self, order: int) -> str:
        return f"the derivative of {self.label}" if order else self.label
