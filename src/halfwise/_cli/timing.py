"""Timing contenders side by side, so that a noisy machine disturbs them all alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

_ROUNDS = 9
# A call that lasts this long averages out the noise itself, and needs fewer rounds.
_LONG_SECONDS = 0.3
# A sample lasts this long, so that the clock's own cost does not show.
_SAMPLE_SECONDS = 0.005


def turn(
    run: Callable[[], object], seconds: float, warm_up: float, synchronize: Callable[[], None] = lambda: None
) -> float:
    """Seconds a call, from calls that last `seconds`, after `warm_up` seconds of untimed ones.

    In those its data returns to the cache, and another library's idle threads stop spinning. `synchronize`
    waits for work that the calls have only queued, as on a GPU.
    """
    if warm_up:
        turn(run, warm_up, 0, synchronize)
    synchronize()
    start, calls = time.perf_counter(), 0
    while True:
        run()
        calls += 1
        if time.perf_counter() - start >= seconds:
            synchronize()
            return (time.perf_counter() - start) / calls


def interleaved(
    contenders: Mapping[str, Any],
    seconds: float = 0.3,
    warm_up: float = _SAMPLE_SECONDS / 2,
    turn: Callable[[Any, float, float], float] = turn,
) -> dict[str, float]:
    """Each contender's seconds a call, from shuffled turns that take about `seconds` for each.

    The fastest gets its median, and each other one that times its median ratio to the fastest within a
    round: a shared machine changes speed between rounds. One that is far slower gets fewer turns.
    """
    for run in contenders.values():
        turn(run, 0, 0)  # may compile something
    samples = {name: [turn(run, _SAMPLE_SECONDS, 0)] for name, run in contenders.items()}
    fastest = min(samples, key=samples.__getitem__)
    least = samples[fastest][0]
    rounds = max(
        _ROUNDS if least < _LONG_SECONDS else 3, int(seconds / max(least, _SAMPLE_SECONDS + warm_up))
    )
    allowance = max(seconds, 3 * rounds * least)
    ratios: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for done in range(1, rounds + 1):
        due = [name for name in contenders if name == fastest or min(samples[name]) * done <= allowance]
        for name in order.sample(due, len(due)):
            is_short = min(samples[name]) < 10 * warm_up
            samples[name].append(turn(contenders[name], _SAMPLE_SECONDS, warm_up if is_short else 0))
        for name in due:
            ratios[name].append(samples[name][-1] / samples[fastest][-1])
    base = statistics.median(samples[fastest][1:])
    return {name: base * statistics.median(ratios[name] or [samples[name][0] / least]) for name in contenders}
