"""Timing contenders side by side, so that a noisy machine disturbs them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

_ROUNDS = 7
# A sample lasts this long, so that the clock's own cost does not show.
_SAMPLE_SECONDS = 0.01


def interleaved(
    contenders: Mapping[str, Callable[[], object]], seconds: float = 0.3, settle: float = 0.0
) -> dict[str, float]:
    """Each contender's median seconds a call, from turns that take about `seconds` for each.

    One that is too slow for that gets fewer turns. `settle` is a pause before each turn, for contenders
    with thread pools of their own, whose idle threads spin for a while.
    """
    first = {name: _seconds_a_call(run, 1) for name, run in contenders.items()}
    # The first call may have compiled something, unless it is so slow that no second one is affordable.
    estimates = {
        name: first[name] if first[name] > 30 else _seconds_a_call(run, 1) for name, run in contenders.items()
    }
    fastest = min(estimates.values())
    rounds = max(_ROUNDS, int(seconds / max(fastest, _SAMPLE_SECONDS, settle)))
    allowance = max(seconds, 3 * rounds * fastest)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, run in contenders.items():
            if estimates[name] * (turn + 1) > allowance:
                continue
            if settle:
                time.sleep(settle)
            calls = int(_SAMPLE_SECONDS / estimates[name])
            if calls:
                run()  # brings its data back into the cache
            samples[name].append(_seconds_a_call(run, max(calls, 1)))
    return {name: statistics.median(samples[name] or [estimates[name]]) for name in contenders}


def _seconds_a_call(run: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls
