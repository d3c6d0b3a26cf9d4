from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from kvdepot import Lookup, Operation

_Result = TypeVar("_Result")


class PolledFuture(Future[_Result]):
    """A lookup or a load as SGLang wants it. SGLang polls it in every step, so it has no thread.

    `result_of` is called once, when the call has ended. `stop` asks for that to be soon.
    """

    def __init__(
        self, call: Lookup | Operation, result_of: Callable[[], _Result], stop: Callable[[], object]
    ) -> None:
        super().__init__()
        self._call, self._result_of, self._stop = call, result_of, stop
        self.set_running_or_notify_cancel()

    def done(self) -> bool:
        return self._ends_within(0)

    def result(self, timeout: float | None = None) -> _Result:
        self._ends_within(float("inf") if timeout is None else timeout)
        return super().result(0)

    def cancel(self) -> bool:
        """It is never done before the daemon has stopped writing, and so is never cancelled."""
        self._stop()
        return False

    def _ends_within(self, seconds: float) -> bool:
        if not super().done() and self._call.done(seconds):
            self.set_result(self._result_of())
        return super().done()
