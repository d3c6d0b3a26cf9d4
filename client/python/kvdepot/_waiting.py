import math
import time
from collections.abc import Callable

# Python handles a signal only between calls into C++, so none of those waits longer than this.
_SLICE = 0.1


def wait_until(happens_within: Callable[[float], bool], timeout: float = math.inf) -> bool:
    """Waits in slices, so that Ctrl-C gets through. Returns False after `timeout` seconds."""
    left = float(timeout)
    deadline = time.monotonic() + left
    while left > _SLICE:
        if happens_within(_SLICE):
            return True
        left = deadline - time.monotonic()
    return happens_within(max(0.0, left))
