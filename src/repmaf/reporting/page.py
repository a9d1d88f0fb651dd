"""The report as one self-contained HTML page, with no external resources or scripts."""

import io

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from repmaf.reporting.schema import ComparisonReport
from repmaf.utils.text import format_title

_PRECISION_COLORS = {"fp32": "#1f5fa8", "fp16": "#7a4fb0", "int8": "#a85400"}
_STOCK_COLOR = "#666666"
_CHECKPOINT_COLOR = "#2e7d32"
# In points. Adjacent rows use different offsets, since exact artifacts have the same score.
_LABEL_OFFSETS = (12, -14, 26, -28, 40, -42)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("repmaf.reporting", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_page(report: ComparisonReport) -> str:
    """Return `report` as an HTML document."""
    charts = {"wide": _render_chart(report, 9, 3.8), "narrow": _render_chart(report, 4, 4.4)}
    return _TEMPLATES.get_template("page.html").render(
        report=report, charts=charts, metric=format_title(report.metric_title)
    )


def _render_chart(report: ComparisonReport, width: float, height: float) -> str:
    """Return an SVG chart of the primary score against latency, of `width` by `height` inches.

    The page embeds the chart unescaped, so it must contain no user-supplied text.
    """
    figure = Figure((width, height), layout="constrained")
    axes = figure.add_subplot(xscale="log")
    axes.set_xlabel(f"Latency (ms) at batch size {report.batch}")
    if checkpoint_score := report.checkpoint_score:
        value = checkpoint_score.value
        min_value = max(0, value - report.max_drop)
        axes.axhspan(min_value, value, color=_CHECKPOINT_COLOR, alpha=0.1, linewidth=0)
        axes.axhline(value, color=_CHECKPOINT_COLOR, linewidth=1, linestyle="--")
    _plot_entries(axes, report)
    handles, labels = axes.get_legend_handles_labels()
    if handles:
        legend = dict(zip(labels, handles, strict=True))  # Keeps one handle per label.
        style = {"ncols": 4, "columnspacing": 0.5, "handletextpad": 0, "frameon": False}
        figure.legend(legend.values(), legend.keys(), loc="outside upper center", **style)
    _format_axes(axes)
    return _serialize_svg(figure)


def _plot_entries(axes: Axes, report: ComparisonReport) -> None:
    """Plot each timed entry of `report`, annotated with its row number."""
    for index, entry in enumerate(report.entries):
        score = report.find_primary_score(entry)
        if not (entry.timing and score):
            continue
        # The name of a generic model's score ends with the user's name for its output.
        axes.set_ylabel(f"{format_title(report.metric_title.partition(' of ')[0])} ({score.unit})")
        point = entry.compute_latency_ms(report.batch), score.value
        color = _STOCK_COLOR if entry.is_stock else _PRECISION_COLORS[entry.precision]
        label = "stock" if entry.is_stock else entry.precision.upper()
        axes.plot(*point, "o", color=color, label=label)
        axes.annotate(
            str(index + 1),
            point,
            (0, _LABEL_OFFSETS[index % len(_LABEL_OFFSETS)]),
            textcoords="offset points",
            ha="center",
            va="center",
            color=color,
            arrowprops={"arrowstyle": "-", "color": color, "linewidth": 0.4},
        )


def _format_axes(axes: Axes) -> None:
    axes.margins(0.08, 0.45)
    locator = LogLocator(subs=_choose_tick_multiples(*axes.get_xlim()))
    axes.xaxis.set(major_locator=locator, minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(alpha=0.3)


def _choose_tick_multiples(min_latency: float, max_latency: float) -> tuple[int, ...]:
    """Return the multiples of each power of ten at which to draw a tick.

    There are fewer for a wider range from `min_latency` to `max_latency`.
    """
    if max_latency < 10 * min_latency:
        return (1, 2, 3, 5, 7)
    return (1, 3) if max_latency < 300 * min_latency else (1,)


def _serialize_svg(figure: Figure) -> str:
    """Return the `<svg>` element of `figure`, without metadata or an XML declaration."""
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(buffer, format="svg", metadata=no_metadata)
    document = buffer.getvalue()
    return document[document.index("<svg") :]
