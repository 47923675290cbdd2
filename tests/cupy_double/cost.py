"""What the work done on the double would cost a GPU."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class Cost:
    launches: int = 0
    """Kernels and library routines. An FFT or a factorisation counts once."""
    bytes: int = 0
    """The size of every array that a launch reads or writes."""
    round_trips: int = 0
    """How often the host waited for the device."""
    uploads: int = 0
    calls: Counter = field(default_factory=Counter)
    bytes_by_call: Counter = field(default_factory=Counter)


active_costs = []


@contextmanager
def count_costs():
    active_costs.append(cost := Cost())
    try:
        yield cost
    finally:
        active_costs.remove(cost)


def record_cost(name, size=0, launches=1, round_trips=0, uploads=0):
    for cost in active_costs:
        cost.launches += launches
        cost.bytes += size
        cost.round_trips += round_trips
        cost.uploads += uploads
        cost.calls[name] += 1
        cost.bytes_by_call[name] += size
