"""The results so far, rewritten after every run so that a benchmark cut short still reports."""

import contextlib
import platform
import re
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import psutil

from cluster.lab.bench import plot, tables
from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Part
from cluster.lab.sandbox import binaries
from workers import __version__


class Report:
    def __init__(self, directory: Path, command: str) -> None:
        self.runs: dict[Part, list[Row]] = {}
        self._directory = directory
        self._about = {
            "command": command,
            "date": datetime.now(UTC).strftime("%Y-%m-%d"),
            "hardware": _hardware(),
            "versions": f"Berth {__version__}, Python {platform.python_version()}, "
            f"Kubernetes {binaries.KUBERNETES}",
        }

    def add(self, part: Part, run: Row) -> None:
        self.runs.setdefault(part, []).append(run)
        parts = {
            name: {"medians": tables.medians(runs), "runs": runs}
            for name, runs in self.runs.items()
        }
        for name, runs in self.runs.items():
            if ratios := tables.beside_no_workers(runs):
                parts[name]["ratios"] = ratios
        if Part.THROUGHPUT in parts:
            ratios = tables.side_by_side(self.runs[Part.THROUGHPUT])
            parts[Part.THROUGHPUT]["ratios"] = ratios
            self._write("throughput.svg", plot.bars(ratios))
        document = msgspec.json.encode(self._about | {"parts": parts})
        self._write("bench.json", msgspec.json.format(document).decode() + "\n")
        self._write("bench.md", self.text() + "\n")

    def text(self) -> str:
        about = "\n".join(f"- {name.capitalize()}: {text}" for name, text in self._about.items())
        return "\n\n".join([about, *(tables.section(*each) for each in self.runs.items())])

    def _write(self, name: str, text: str) -> None:
        partial = self._directory / f".{name}"
        partial.write_text(text, encoding="utf-8")
        partial.replace(self._directory / name)


def _hardware() -> str:
    model = platform.machine()
    with contextlib.suppress(OSError):  # only Linux names its processor there
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            model = found[1]
    memory = psutil.virtual_memory().total / 2**30
    return f"{psutil.cpu_count()} CPUs ({model}), {memory:.0f} GiB, {platform.system()}"
