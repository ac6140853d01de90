"""rotbench score"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from rotbench.cli.output import progress, reports

if TYPE_CHECKING:
    from rotbench.output.tables import Document


@click.command("score", short_help="Give AP and mAP of DOTA Task1 result files.")
@click.argument("results", type=click.Path(exists=True, path_type=Path))
@click.argument("labels", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--form",
    type=click.Choice(["11-point", "area"], case_sensitive=False),
    default="11-point",
    help="Average the precision at 11 recalls, as DOTA does, or take the area under the whole curve.",
)
@reports
def command(results: Path, labels: Path, form: str) -> tuple["Document", bool]:
    """Give per-class AP and mAP at IoU 0.5, 0.75 and 0.5:0.95, by DOTA's rules.

    \b
    RESULTS  a folder of Task1_<class>.txt, with lines: image score x1 y1 ... x4 y4
    LABELS   a folder of <image>.txt, with lines: x1 y1 ... x4 y4 class [difficult]
    """
    from rotbench.scoring import read_task1, score
    from rotbench.scoring.report import document

    with progress() as update:
        task = read_task1(results, labels)
        scores = score(task.detections, task.labels, form, update)
    return document(scores, task), True
