"""The figures of a run, as they are saved and drawn."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Chart:
    title: str
    x_label: str  # empty if the places along that axis are names, which get bars
    y_label: str
    series: dict[str, list[tuple[float | str, float]]] = field(default_factory=dict)

    def add(self, name: str, x: float | str, y: float) -> None:
        self.series.setdefault(name, []).append((x, y))


@dataclass
class Record:
    setting: str = ""  # the device, the type and the versions
    charts: dict[str, Chart] = field(default_factory=dict)
    seconds: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)  # by group, cell and contender

    def chart(self, name: str, title: str, x_label: str, y_label: str) -> Chart:
        return self.charts.setdefault(name, Chart(title, x_label, y_label))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def load(cls, path: Path) -> "Record":
        saved = json.loads(path.read_bytes())
        return cls(**saved | {"charts": {name: Chart(**chart) for name, chart in saved["charts"].items()}})
