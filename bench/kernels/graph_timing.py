"""Times a launch as rig.cc does, for the kernels that are timed from Python."""

import statistics
from collections.abc import Callable

import torch

FEWEST_LAUNCHES = 10
REPLAYS = 21


def sets_for(traffic_bytes: int) -> int:
    """How many sets of inputs the launches rotate through."""
    return min(max((1 << 30) // traffic_bytes, 2), 200)


def microseconds(sets: int, launch: Callable[[int], object]) -> float:
    """The median time of one launch, from replays of a graph of many."""
    launches = max(sets, FEWEST_LAUNCHES)
    launch(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for i in range(launches):
            launch(i % sets)
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times: list[float] = []
    for replay in range(REPLAYS):
        flush.fill_(replay)
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(1e3 * start.elapsed_time(stop) / launches)
    return statistics.median(times)
