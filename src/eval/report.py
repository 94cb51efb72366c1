"""One HTML file, with its figures inside, for one or more experiments."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from . import plots
from .experiment import CUBLAS
from .scores import Scores, summarise


def _data_url(figure: Figure) -> str:
    figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def _section(scores: Scores) -> dict[str, Any]:
    figures = {"Speed-up by M": plots.speedup_by_m} if CUBLAS in scores.methods else {}
    if scores.has_oracle:
        figures |= {
            "Distribution of regret": plots.regret_distribution,
            "Regret against budget": plots.regret_by_budget,
            "The ten worst problems": plots.worst_problems,
        }
    picks = scores.of(scores.subject)
    picks["vs_cublas"] = scores.speedups(CUBLAS, "us")
    return {
        "summary": summarise(scores),
        "facts": scores.facts,
        "figures": {title: _data_url(draw(scores)) for title, draw in figures.items()},
        "worst": picks.nlargest(plots.WORST_COUNT, "regret").to_dict("records") if scores.has_oracle else [],
        "losses": picks[picks["vs_cublas"] < 1].nsmallest(plots.WORST_COUNT, "vs_cublas").to_dict("records"),
    }


def write_report(experiments: Sequence[Scores], path: Path) -> None:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    # NaN is the only value that differs from itself.
    environment.filters["percent"] = lambda value: f"{value:.1%}" if value == value else "-"
    environment.filters["times"] = lambda value: f"{value:.3f}×" if value == value else "-"
    environment.filters["label"] = lambda method: plots.LABELS.get(method, method)
    template = environment.from_string(
        Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(template.render(sections=[_section(scores) for scores in experiments]), encoding="utf-8")
