"""Making a checkpointed region take the same kernels when it is recomputed as it took in the forward pass.

The switch or the dispatch modes may have changed by then. Other kernels would save other tensors, which
PyTorch refuses, or round otherwise, which can send a token to another expert.
"""

from collections import Counter
from collections.abc import Hashable
from weakref import WeakKeyDictionary

from .._internals.checkpoint import places

# What was asked, and the number of tensors saved by then. That number keeps the two passes in step.
_Moment = tuple[Hashable, int]

_answers: WeakKeyDictionary[object, dict[_Moment, list[bool]]] = WeakKeyDictionary()  # by region
_asked: WeakKeyDictionary[object, Counter[_Moment]] = WeakKeyDictionary()  # by recomputation


def as_in_forward(question: Hashable, answer: bool) -> bool:
    """`answer`, except in a recomputation, which gets the answer that forward had at the same point."""
    records = []
    for region, run, tensors_saved, is_recomputed in places():
        answers, moment = _answers.setdefault(region, {}), (question, tensors_saved)
        if not is_recomputed:
            records.append(answers.setdefault(moment, []))
            continue
        asked = _asked.setdefault(run, Counter())
        # A forward pass that asked nothing ran before the first `enable()`.
        given = answers.get(moment) or [answer and bool(answers)]
        answer = given[min(asked[moment], len(given) - 1)]
        asked[moment] += 1
        break
    for record in records:
        record.append(answer)
    return answer
