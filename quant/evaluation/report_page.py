"""A report as one HTML page, which runs no script and fetches nothing."""

from collections.abc import Iterator
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ling_edge.quant.evaluation import plot, report_tables
from ling_edge.quant.evaluation.intervals import Estimate
from ling_edge.quant.evaluation.report import Figures, Report
from ling_edge.quant.evaluation.trace import SAMPLE_STRIDE

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def render_page(report: Report) -> str:
    template = _TEMPLATES.get_template("report.html.jinja")
    return template.render(report=report, tables=report_tables, frame=plot, plots=list(_plots(report)))


def _percentiles(figures: Figures) -> list[Estimate]:
    return [figures.kl_median, figures.kl_p90, figures.kl_p99, Estimate(figures.kl_max)]


def _plots(report: Report) -> Iterator[plot.Plot]:
    series = [measurement for _, measurement in report_tables.measured(report)]
    first = series[0]
    if len(first.domains) > 1:
        yield plot.lay_out(
            "KL by domain",
            "The mean. A domain that stands out is one that quantizing hurt more.",
            list(first.domains),
            [[figures.kl_mean for figures in each.domains.values()] for each in series],
            joined=False,
        )
    yield plot.lay_out(
        "KL by percentile",
        "Most tokens barely change, and a few change much.",
        ["median", "90%", "99%", "largest"],
        [_percentiles(each.overall) for each in series],
    )
    yield plot.lay_out(
        "KL by position",
        "The mean, by a token's place in its sequence. A rise means that error builds up in the model's state.",
        [label for label, _ in report_tables.by_position(report).rows],
        [[span.kl_mean for span in each.positions] for each in series],
    )
    yield plot.lay_out(
        "Hidden-state error by layer",
        f"The hidden states' relative distance from the reference's, at one token in {SAMPLE_STRIDE}.",
        [str(layer) for layer in range(len(first.layers))],
        [[Estimate(layer.hidden_state_error) for layer in each.layers] for each in series],
        percent=True,
    )
    routed = [n for n, layer in enumerate(first.layers) if layer.route_agreement is not None]
    if routed:
        yield plot.lay_out(
            "Route agreement by layer",
            "The share of the experts chosen by the reference that were also chosen here.",
            [str(layer) for layer in routed],
            [[Estimate(each.layers[n].route_agreement or 0) for n in routed] for each in series],
            logarithmic=False,
            percent=True,
        )
