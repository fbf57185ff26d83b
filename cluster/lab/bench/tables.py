"""Runs into medians, and medians into Markdown tables."""

from collections.abc import Sequence
from statistics import median

from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Contender, Part
from cluster.lab.sandbox.terminal import padded

# What tells one case of a part from another. Its other numbers are measurements.
_CASE = ("workload", "contender", "case", "nodes", "pods", "backlog", "workers")


def medians(runs: Sequence[Row]) -> list[Row]:
    """One row for each case, over the runs that count."""
    cases: dict[tuple[tuple[str, object], ...], list[Row]] = {}
    for run in runs:
        if not run.get("void"):
            case = tuple((column, run[column]) for column in _CASE if column in run)
            cases.setdefault(case, []).append(run)
    return [
        dict(case) | {"runs": len(counted)} | _median_columns(counted)
        for case, counted in cases.items()
    ]


def _median_columns(runs: list[Row]) -> Row:
    values: dict[str, list[float]] = {}
    for run in runs:
        for column, value in run.items():
            if column not in (*_CASE, "run") and type(value) in (int, float):
                values.setdefault(column, []).append(value)
    return {column: median(each) for column, each in values.items()}


def side_by_side(runs: Sequence[Row]) -> list[Row]:
    """One row for each workload, with the ratios of the medians."""
    cases = {(row["workload"], row["contender"]): row for row in medians(runs)}
    ceiling = cases.get(("identical", Contender.CEILING), {}).get("pods_per_second")
    rows = []
    schedulers = (Contender.KUBE_SCHEDULER, Contender.BERTH)
    for name in dict.fromkeys(r["workload"] for r in runs if r.get("contender") in schedulers):
        kube = cases.get((name, Contender.KUBE_SCHEDULER), {})
        berth = cases.get((name, Contender.BERTH), {})
        theirs, ours = kube.get("pods_per_second"), berth.get("pods_per_second")
        # The ceiling writes every event, so Berth is set against it only once it has too.
        complete = berth.get("with_events_per_second")
        rows.append(
            {
                "workload": name,
                "kube-scheduler": theirs,
                "berth": ours,
                "ratio": ours / theirs if ours and theirs else None,
                "ceiling": ceiling,
                "berth_with_events": complete,
                "ratio_with_events": complete / theirs if complete and theirs else None,
                "of_ceiling": complete / ceiling if complete and ceiling else None,
                "leader_cpu_share": berth.get("leader_cpu_share"),
                "runs": f"{kube.get('runs', 0)} + {berth.get('runs', 0)}",
            }
        )
    return rows


def beside_no_workers(runs: Sequence[Row]) -> list[Row]:
    """Each case that has workers, as a ratio of medians to the same case with none."""

    def case(row: Row) -> tuple[tuple[str, object], ...]:
        return tuple((name, row[name]) for name in _CASE if name in row and name != "workers")

    def ratio(row: Row, column: str) -> float | None:
        theirs = alone[case(row)].get(column)
        return row[column] / theirs if theirs and column in row else None

    rows = [row for row in medians(runs) if "workers" in row]
    alone = {case(row): row for row in rows if not row["workers"]}
    return [
        dict(case(row))
        | {
            "workers": row["workers"],
            "alone_per_second": alone[case(row)].get("pods_per_second"),
            "pods_per_second": row.get("pods_per_second"),
            "ratio": ratio(row, "pods_per_second"),
            "leader_cpu_ratio": ratio(row, "leader_cpu_ms_per_pod"),
            "late_percent": row.get("late_percent"),
        }
        for row in rows
        if row["workers"] and case(row) in alone
    ]


def section(part: Part, runs: Sequence[Row]) -> str:
    blocks = [f"## {part}"]
    if part == Part.THROUGHPUT:
        blocks += ["Pods a second, as medians.", markdown(side_by_side(runs))]
    if ratios := beside_no_workers(runs):
        blocks += ["Beside the same Berth with no workers.", markdown(ratios)]
    blocks.append(markdown(medians(runs)))
    if capped := [run for run in runs if run.get("capped")]:
        blocks.append(
            f"{len(capped)} of {len(runs)} runs were stopped at the cap, and give their rate over "
            f"the first {capped[0]['seconds']:.3g} s."
        )
    void = [f"- Not counted: {describe(run)}" for run in runs if run.get("void")]
    return "\n\n".join(filter(None, [*blocks, "\n".join(void)]))


def describe(run: Row) -> str:
    """A run on one line."""
    case = ", ".join(
        run[column] if isinstance(run[column], str) else f"{column} {run[column]:,}"
        for column in (*_CASE, "run")
        if column in run
    )
    figures = [
        f"{_heading(column)} {_cell(value)}"
        for column, value in run.items()
        if column not in _CASE and isinstance(value, float)
    ]
    return f"{case}: {' '.join(run.get('void', '').split()) or ', '.join(figures)}"


def markdown(rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    if not columns:
        return ""
    headings = [_heading(column) for column in columns]
    lines = padded([headings] + [[_cell(row.get(column)) for column in columns] for row in rows])
    lines.insert(1, ["-" * len(cell) for cell in lines[0]])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _heading(column: str) -> str:
    return column.replace("_per_second", "/s").replace("_per_pod", "/pod").replace("_", " ")


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)
