"""The connector's counters, for vLLM's log and its /metrics."""

from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

_COUNTERS = {
    "loads": "Loads that succeeded, counted on each rank.",
    "loaded_bytes": "Bytes that those loads copied.",
    "failed_loads": "Loads that failed or were cancelled, counted on each rank.",
    "stores": "Stores that succeeded, counted on each rank.",
    "stored_bytes": "Bytes that those stores added to the cache.",
    "failed_stores": "Stores that failed or were cancelled, counted on each rank.",
    "shed_objects": "Objects that the daemon dropped under overload.",
    "failed_lookups": "Lookups that missed because the daemon or a rank was away.",
}


class Stats(KVConnectorStats):
    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: KVConnectorStats) -> KVConnectorStats:
        self.data = dict(Counter(self.data) + Counter(other.data))
        return self

    def reduce(self) -> dict[str, int | float]:
        return dict(self.data)

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._counters: dict[str, Any] = {
            name: self._counter_cls(
                name=f"vllm:kvdepot_{name}", documentation=text, labelnames=self._labelnames
            )
            for name, text in _COUNTERS.items()
        }

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, count in transfer_stats_data.items():
            self._counters[name].labels(*self.per_engine_labelvalues[engine_idx]).inc(count)
