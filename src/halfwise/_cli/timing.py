"""Timing contenders side by side, so that a noisy machine disturbs them all alike."""

import functools
import random
import statistics
import time
from collections.abc import Callable, Mapping

_ROUNDS = 9
# A call that lasts this long averages out the noise itself, and needs fewer rounds.
_LONG_SECONDS = 0.3
# A sample lasts this long, so that the clock's own cost does not show.
_SAMPLE_SECONDS = 0.005


def interleaved(
    contenders: Mapping[str, Callable[[], object]],
    seconds: float = 0.3,
    warm_up: float = _SAMPLE_SECONDS / 2,
    synchronize: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Each contender's seconds a call, from shuffled turns that take about `seconds` for each.

    The fastest gets its median, and each other one that times its median ratio to the fastest within a
    round: a shared machine changes speed between rounds. One that is far slower gets fewer turns.

    A turn starts with `warm_up` seconds of untimed calls, in which its data returns to the cache and
    another library's idle threads stop spinning. `synchronize` waits for work that the calls have only
    queued, as on a GPU, and is called at both ends of a turn.
    """
    seconds_a_call = functools.partial(_seconds_a_call, synchronize=synchronize)
    for run in contenders.values():
        run()  # may compile something
    samples = {name: [seconds_a_call(run, _SAMPLE_SECONDS)] for name, run in contenders.items()}
    fastest = min(samples, key=samples.__getitem__)
    least = samples[fastest][0]
    rounds = max(
        _ROUNDS if least < _LONG_SECONDS else 3, int(seconds / max(least, _SAMPLE_SECONDS + warm_up))
    )
    allowance = max(seconds, 3 * rounds * least)
    ratios: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for turn in range(1, rounds + 1):
        due = [name for name in contenders if name == fastest or min(samples[name]) * turn <= allowance]
        for name in order.sample(due, len(due)):
            if min(samples[name]) < 10 * warm_up:
                seconds_a_call(contenders[name], warm_up)
            samples[name].append(seconds_a_call(contenders[name], _SAMPLE_SECONDS))
        for name in due:
            ratios[name].append(samples[name][-1] / samples[fastest][-1])
    base = statistics.median(samples[fastest][1:])
    return {name: base * statistics.median(ratios[name] or [samples[name][0] / least]) for name in contenders}


def _seconds_a_call(run: Callable[[], object], at_least: float, synchronize: Callable[[], None]) -> float:
    synchronize()
    start, calls = time.perf_counter(), 0
    while True:
        run()
        calls += 1
        if time.perf_counter() - start >= at_least:
            synchronize()
            return (time.perf_counter() - start) / calls
