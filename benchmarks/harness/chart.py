"""Results as an SVG: a panel a benchmark, a bar a case, and a whisker for its range."""

from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.harness.report import number
from benchmarks.harness.runner import Run, Series

_WIDTH, _MARGIN, _ROW = 760, 20, 24
_BARS_START, _BARS_WIDTH = 230, 440
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.title { font-weight: 600 } .metric { fill: #59636e; font-weight: 400 }
.page { fill: #fff } .first { fill: #1a7f64 } .other { fill: #afb8c1 } line { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .metric { fill: #9198a1 } line { stroke: #f0f6fc }
  .page { fill: #0d1117 } .first { fill: #3fb68b } .other { fill: #59636e }
}
"""


def svg(runs: Sequence[Run]) -> str:
    """Charts the first metric of each run that has something to compare."""
    shapes: list[str] = []
    top = _MARGIN
    for run in runs:
        measured = [s for s in run.series if s.samples and run.metrics[0] in s.samples]
        if len(measured) > 1:
            shapes += _panel(run, measured, top)
            top += _ROW * (len(measured) + 2)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{top}"'
            f' viewBox="0 0 {_WIDTH} {top}" role="img">',
            "<title>Benchmark medians, with their ranges</title>",
            f"<style>{_STYLE}</style>",
            '<rect class="page" width="100%" height="100%"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _panel(run: Run, measured: Sequence[Series], top: int) -> Iterator[str]:
    metric = run.metrics[0]
    scale = _BARS_WIDTH / (max(max(series.samples[metric]) for series in measured) or 1)
    yield (
        f'<text class="title" x="{_MARGIN}" y="{top + 13}">{escape(run.title)}'
        f'<tspan class="metric" dx="8">{escape(metric)}</tspan></text>'
    )
    for row, series in enumerate(measured, start=1):
        y, median = top + row * _ROW, series.median(metric)
        low, high = (round(_BARS_START + end(series.samples[metric]) * scale) for end in (min, max))
        kind = "first" if series is run.series[0] else "other"
        yield (
            f'<text x="{_BARS_START - 8}" y="{y + 13}" text-anchor="end">'
            f"{escape(series.case.label)}</text>"
            f'<rect class="{kind}" x="{_BARS_START}" y="{y}" width="{median * scale:.1f}"'
            ' height="17"/>'
            f'<line x1="{low}" x2="{high}" y1="{y + 8.5}" y2="{y + 8.5}"/>'
            f'<text x="{high + 6}" y="{y + 13}">{number(median)}</text>'
        )
