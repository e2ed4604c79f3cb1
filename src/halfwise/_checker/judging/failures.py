"""What an exception in a mode means, given that the target runs in float32."""

import re
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..._formats import FORMATS, HALF_DTYPES, name_of
from ..findings import Anomaly, Site
from ..running.calls import Call, flatten
from ..running.detours import name_of_function
from ..running.observer import Observer
from ..running.runs import Job, Run, run
from ..running.sites import is_users
from ..tracing import causes
from ..tracing.tracer import Tracer

_DTYPE_WORDS = re.compile(r"bfloat16|float16|half|double|float64|float", re.IGNORECASE)


class LastFunction(torch.overrides.TorchFunctionMode):
    """Catches a function that refuses its arguments before it reaches any operator.

    Such a mode turns off some of PyTorch's fast paths, so it is used only in a second run.
    """

    def __init__(self) -> None:
        super().__init__()
        self.name = ""
        self.dtypes: list[torch.dtype] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except Exception:
            self.name = name_of_function(func)
            self.dtypes = _dtypes(flatten((*args, *(kwargs or {}).values())))
            raise


def _dtypes(values: Iterable[Any]) -> list[torch.dtype]:
    return list(dict.fromkeys(x.dtype for x in values if isinstance(x, Tensor) and x.dtype in FORMATS))


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


def diagnose(job: Job, outcome: Run, tracer: Tracer) -> Anomaly:
    """Why a mode's run raised. The exception is then dropped."""
    assert outcome.exception is not None
    anomaly = tracer.reinterpreted or _cause(outcome.exception, job, tracer)
    outcome.exception = tracer.refused = None  # their frames hold the run's tensors in a cycle
    return anomaly


def _cause(error: Exception, job: Job, tracer: Tracer) -> Anomaly:
    if tracer.refused and tracer.refused[2] in str(error):
        return _of_operator(*tracer.refused[:2], summary(error))
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    function = LastFunction()
    if tracer.sites.node is None:
        run(job, tracer.mode, Observer(job.sites()), around_forward=function)
    site, innermost = tracer.sites.of_exception(function.name, frames), frames[0][0].f_code
    site = site._replace(op=site.op or innermost.co_name)
    if len(function.dtypes) > 1:
        return _mismatch(site, function.dtypes, summary(error))
    # With no operands to look at, there is only PyTorch's message. The user's own is a demand for float32.
    named = {word.lower() for word in _DTYPE_WORDS.findall(str(error))}
    is_explicit = site.phase == "forward" or type(error) is not RuntimeError
    raised_by_user = is_users(innermost) and is_explicit
    if not function.name and not raised_by_user and len(named) > 1:
        return _mismatch(site, [], summary(error))
    return _unsupported(site, function.dtypes, summary(error))


def _of_operator(call: Call, site: Site, text: str) -> Anomaly:
    dtypes = _dtypes(call.tensors)
    asked = call.kwargs.get("dtype") or (dtypes[0] if dtypes else None)
    numbers = [value for value in call.values if type(value) in (int, float) and abs(value) != torch.inf]
    if "overflow" in text and numbers:
        value = max(numbers, key=abs)
        for dtype in (asked, *HALF_DTYPES):
            if dtype in FORMATS and abs(value) > torch.finfo(dtype).max:
                return causes.overflow(site, "a constant", value, dtype)

    def accepts(dtype: torch.dtype) -> bool:
        return call.repeat(lambda tensor: call.operand(tensor).to(dtype), dtype) is not None

    if len(dtypes) > 1 and any(accepts(dtype) for dtype in dtypes if dtype in HALF_DTYPES):
        return _mismatch(site, dtypes, text)
    return _unsupported(site, dtypes, text)


def _mismatch(site: Site, dtypes: list[torch.dtype], text: str) -> Anomaly:
    mixed = " and ".join(map(name_of, dtypes)) or "different dtypes"
    hint = (
        "cast one operand to the other's dtype, as in `value.to(x.dtype)`; a float32 one may come from a new "
        "tensor, such as `torch.ones(...)`, that needs `dtype=x.dtype`"
    )
    if site.inside:
        hint = "autocast is off in backward; decorate the function with hw.amp.autocast_function"
    return Anomaly("dtype-mismatch", site, f"its operands have {mixed}: {text}", hint, severity="error")


def _unsupported(site: Site, dtypes: list[torch.dtype], text: str) -> Anomaly:
    given = next((name_of(dtype) for dtype in dtypes if dtype in HALF_DTYPES), "half precision")
    hint = "call it on float32 inputs, outside autocast, and cast the result back"
    message = f"it runs in float32 but not in {given}: {text}"
    return Anomaly("unsupported", site, message, hint, severity="error")
