"""What a run has measured. It is saved after every round, so a run that is cut short keeps it."""

import json
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self


@dataclass
class Row:
    title: str
    headline: str
    rounds: dict[str, list[dict[str, float]]] = field(default_factory=dict)  # By system.

    @property
    def less_is_better(self) -> bool:
        return self.headline.endswith("_ms")

    def values(self, system: str, figure: str | None = None) -> list[float]:
        return [figures[figure or self.headline] for figures in self.rounds[system]]

    def median(self, system: str, figure: str | None = None) -> float:
        return statistics.median(self.values(system, figure))

    def best_rival(self) -> str | None:
        """Of the other offloaders; or no offload, if none of those ran."""
        rivals = [each for each in self.rounds if each != "none" and "kvdepot" not in each]
        choose = min if self.less_is_better else max
        return choose(rivals, key=self.median, default="none" if "none" in self.rounds else None)

    def lead(self, system: str, other: str) -> float:
        """How many times better the one is than the other."""
        ratio = self.median(system) / self.median(other)
        return 1 / ratio if self.less_is_better else ratio


@dataclass
class ShapeResults:
    title: str
    rows: dict[str, Row] = field(default_factory=dict)
    pcie_bytes_per_s: list[float] = field(default_factory=list)
    # By system: whether loaded documents gave the log probabilities of vLLM's own hits.
    exact: dict[str, bool] = field(default_factory=dict)
    did_not_run: dict[str, str] = field(default_factory=dict)

    def add(
        self, row: str, title: str, headline: str, system: str, figures: Mapping[str, float]
    ) -> None:
        rounds = self.rows.setdefault(row, Row(title, headline)).rounds
        rounds.setdefault(system, []).append(dict(figures))


@dataclass
class Results:
    machine: dict[str, str]
    shapes: dict[str, ShapeResults] = field(default_factory=dict)

    def save(self, file: Path) -> None:
        file.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, file: Path) -> Self:
        saved = json.loads(file.read_text())
        shapes = {
            name: ShapeResults(**shape | {"rows": {k: Row(**v) for k, v in shape["rows"].items()}})
            for name, shape in saved["shapes"].items()
        }
        return cls(saved["machine"], shapes)
