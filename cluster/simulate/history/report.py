"""A playback as one HTML file, with no script and nothing to fetch."""

from collections.abc import Iterator
from html import escape

from cluster.explain.section import Section
from cluster.simulate.history import figures, plots, summary
from cluster.simulate.history.figures import Level, Totals
from cluster.simulate.history.playback import Playback
from cluster.simulate.history.player import Outcome

_STYLE = """
:root { color-scheme: light dark; --soft: light-dark(#5c6570, #a3acb6);
  --line: light-dark(#dde1e6, #39404a) }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1080px; margin: 2rem auto; padding: 0 1rem }
h1 { margin: 0 0 .5rem } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
p { margin: .3rem 0; overflow-wrap: anywhere } .soft, th { color: var(--soft) }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { text-align: right; padding: .3rem 0 .3rem 1rem; border-bottom: 1px solid var(--line);
  white-space: nowrap; font-variant-numeric: tabular-nums }
th { font-size: .75rem } tr > :first-child { text-align: left; padding-left: 0 }
svg { width: 100%; font-size: 12px } svg text { fill: var(--soft) }
.grid { stroke: var(--line) } .ceiling { stroke: var(--soft); stroke-dasharray: 5 4 }
.legend span { white-space: nowrap; margin-right: .8rem }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .3em }
"""


def render(playback: Playback, totals: Totals, source: str) -> str:
    *tables, conclusion = summary.as_sections(playback, totals)
    title = f"Berth on the jobs of {escape(source)}"
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
            *_section(conclusion),
            '<p class="soft">A wait is all the time from submission to finish beyond the'
            " job's duration, so it includes lost work.</p>",
            *(f"<p><b>Note:</b> {escape(note)}</p>" for note in playback.notes),
            *_plots(playback, totals),
            *(part for table in tables for part in _section(table)),
            "</html>\n",
        ]
    )


def _plots(playback: Playback, totals: Totals) -> Iterator[str]:
    teams, span = _largest_teams(playback, totals), totals.span_s
    if span and totals.all.gpu_hours:
        used = {team: Level.of(figures.running(its)) for team, its in teams.items()}
        yield plots.stacked(f"GPUs in use, of {playback.gpus:,}", used, span, playback.gpus)
        wanted = {team: Level.of(figures.waiting(its)) for team, its in teams.items()}
        yield plots.stacked("GPUs that jobs wait for", wanted, span)
    for by, groups in (("team", teams), ("size", figures.by_size(playback.outcomes))):
        waits = {name: figures.waits_of(its) for name, its in groups.items()}
        if waits := {name: its for name, its in waits.items() if len(its)}:
            yield plots.tails(f"Jobs that wait longer than a given time, by {by}", waits)


def _largest_teams(playback: Playback, totals: Totals) -> dict[str, list[Outcome]]:
    """As many as there are colours. The last then stands for all the rest."""
    teams = figures.by_team(playback.outcomes)
    if len(teams) <= len(plots.COLOURS):
        return teams
    ranked = sorted(teams, key=lambda team: -totals.by_team[team].gpu_hours)
    shown, rest = ranked[: len(plots.COLOURS) - 1], ranked[len(plots.COLOURS) - 1 :]
    others = [outcome for team in rest for outcome in teams[team]]
    return {team: teams[team] for team in sorted(shown)} | {f"{len(rest):,} others": others}


def _section(section: Section) -> Iterator[str]:
    if section.title:
        yield f"<h2>{escape(section.title)}</h2>"
    yield from (f"<p>{escape(line)}</p>" for line in section.lines)
    if section.rows:
        yield '<div class="wide"><table>'
        for tag, rows in (("th", [section.columns]), ("td", section.rows)):
            for row in rows:
                yield f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row)}</tr>"
        yield "</table></div>"
