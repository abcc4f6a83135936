"""The `report` command."""

import os
from base64 import b64encode
from importlib.resources import files
from pathlib import Path

from jinja2 import Template

from torchrl_suf.config.settings import ReportSettings
from torchrl_suf.config.validation import create_settings
from torchrl_suf.core.storage import write_atomically
from torchrl_suf.errors import require_new_directory
from torchrl_suf.reports.comparison import group_runs
from torchrl_suf.reports.figures import FIGURES, draw_figures
from torchrl_suf.reports.results import read_results
from torchrl_suf.reports.tables import build_tables, encode_runs_csv

GENERATOR = "torchrl-suf report"


def report(*directories: str | os.PathLike[str], **keywords: object) -> Path:
    """Compare runs on a self-contained HTML page, and write its figures and `runs.csv` beside it.

    Args:
        *directories: Run directories, or directories that contain runs at any depth.
        **keywords: The fields of `ReportSettings`. An earlier report in `out` is replaced.

    Returns:
        The path of `index.html`.

    Raises:
        InputError: No finished run is found, or `out` contains other files than a report.
    """
    paths = [Path(path).expanduser() for path in directories]
    settings = create_settings(ReportSettings, directories=paths, **keywords)
    page_path = settings.out / "index.html"
    if not (page_path.is_file() and GENERATOR.encode() in page_path.read_bytes()):
        require_new_directory(settings.out)
    results, exclusions = read_results(settings.directories)
    tasks = group_runs(results)
    figures = draw_figures(tasks)
    template = Template(files("torchrl_suf.reports").joinpath("page.html").read_text("utf-8"), autoescape=True)
    html = template.render(
        generator=GENERATOR,
        tables=build_tables(tasks),
        figures=[(figure, b64encode(figure.content).decode()) for figure in figures],
        runs=[result.name for result in results],
        exclusions=exclusions,
    )
    settings.out.mkdir(parents=True, exist_ok=True)
    write_atomically(page_path, html.encode(errors="replace"))
    write_atomically(settings.out / "runs.csv", encode_runs_csv(tasks))
    for file_name in FIGURES:
        (settings.out / file_name).unlink(missing_ok=True)
    for figure in figures:
        write_atomically(settings.out / figure.file_name, figure.content)
    return page_path
