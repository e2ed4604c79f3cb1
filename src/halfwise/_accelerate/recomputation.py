"""Making a checkpointed region take the same kernels when it is recomputed as it took in the forward pass.

The switch or the dispatch modes may have changed by then. Other kernels would save other tensors, which
PyTorch refuses, or round otherwise, which can send a token to another expert.
"""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from .._internals.checkpoint import current_place

# For each region, by what was asked and the number of tensors saved by then.
_answers: WeakKeyDictionary[object, dict[tuple[Hashable, int], bool]] = WeakKeyDictionary()


def as_in_forward(question: Hashable, answer: bool) -> bool:
    """`answer`, except in a recomputation, which gets the answer that forward had at the same point."""
    if (place := current_place()) is None:
        return answer
    answers, key = _answers.setdefault(place.region, {}), (question, place.tensors_saved)
    if place.is_recomputed:
        # A forward pass that asked nothing ran before the first `enable()`.
        return answers.get(key, answer and bool(answers))
    answers[key] = answer
    return answer
