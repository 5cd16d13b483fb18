"""The HTML report: one file, with no script and nothing to fetch."""

import base64
import io

import jinja2
from matplotlib.figure import Figure

from specserve.loadtest import plots, report
from specserve.loadtest.verdict import configuration_line
from specserve_client.load.figures import Figures, show, show_counts, show_percentiles

_REASONS = {
    "no_proposal": "the gate was open, but no drafter had a guess worth checking",
    "error": "the request failed",
    "operator": "the method or class is switched off, or no drafter is loaded",
    "temperature": "the request was at or above max_temperature",
    "workload": "its workload class does not speculate",
    "health": "recent drafts lost time",
    "load": "the batch was above disable_by_batch_size, or drafts could not pay at its size",
    "context": "the sequence outgrew the drafter's window",
    "options": "the engine could not honour an option while drafting",
}


def render(results: Figures) -> str:
    cells = [(load["label"], arm, cell) for load in results["loads"] for arm, cell in load["arms"].items()]
    seen = {reason for *_, cell in cells for reason in (*cell["not_drafted"], *cell["partly_gated"])}
    figures = (plots.goodput, plots.throughput, plots.latency)
    return fill(
        "loadtest/page.html",
        **results,
        cells=cells,
        overview=report.overview(results),
        configuration=configuration_line(results["verdict"]),
        reasons={reason: meaning for reason, meaning in _REASONS.items() if reason in seen},
        plots={plot.__name__: embed(plot(results)) for plot in figures},
        show=show,
        show_percentiles=show_percentiles,
        show_counts=show_counts,
    )


def fill(template: str, **values: object) -> str:
    loader = jinja2.PackageLoader("specserve", "")
    pages = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return pages.get_template(template).render(values)


def embed(figure: Figure) -> str:
    figure.savefig(image := io.BytesIO(), format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
