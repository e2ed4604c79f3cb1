"""Timing contenders side by side, so that a noisy machine disturbs them all alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

_ROUNDS = 7
# A sample lasts this long, so that the clock's own cost does not show.
_SAMPLE_SECONDS = 0.005


def interleaved(
    contenders: Mapping[str, Callable[[], object]], seconds: float = 0.3, warm_up: float = _SAMPLE_SECONDS / 2
) -> dict[str, float]:
    """Each contender's median seconds a call, from shuffled turns that take about `seconds` for each.

    One that is far slower than the fastest gets fewer turns. Each turn starts with `warm_up` seconds of
    untimed calls, in which its data returns to the cache and another library's idle threads stop spinning.
    """
    for run in contenders.values():
        run()  # may compile something
    estimates = {name: _seconds_a_call(run, 0) for name, run in contenders.items()}
    fastest = min(estimates.values())
    rounds = max(_ROUNDS, int(seconds / max(fastest, _SAMPLE_SECONDS + warm_up)))
    allowance = max(seconds, 3 * rounds * fastest)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for turn in range(rounds):
        for name in order.sample(list(contenders), len(contenders)):
            if estimates[name] * (turn + 1) <= allowance:
                if estimates[name] < 10 * warm_up:
                    _seconds_a_call(contenders[name], warm_up)
                samples[name].append(_seconds_a_call(contenders[name], _SAMPLE_SECONDS))
                estimates[name] = statistics.median(samples[name])
    return estimates


def _seconds_a_call(run: Callable[[], object], at_least: float) -> float:
    start, calls = time.perf_counter(), 0
    while True:
        run()
        calls += 1
        if (elapsed := time.perf_counter() - start) >= at_least:
            return elapsed / calls
