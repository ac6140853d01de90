"""rotbench score"""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rotbench.cli.boxes import image_size_option, protect_data_set
from rotbench.cli.output import progress, protect, reports

if TYPE_CHECKING:
    from rotbench.output.tables import Document


@click.command("score", short_help="Give AP and mAP of a detector's result files.")
@click.argument("results", type=click.Path(exists=True, path_type=Path))
@click.argument("labels", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--form",
    type=click.Choice(["11-point", "area"], case_sensitive=False),
    default="11-point",
    help="Average the precision at 11 recalls, as DOTA does, or take the area under the whole curve.",
)
@click.option(
    "--classes",
    metavar="FILE|A,B,…",
    help="The names of classes 0, 1, …, where one side has numbers: a list, a classes.txt or a YAML.",
)
@image_size_option
@click.option(
    "--merge-iou",
    type=click.FloatRange(0, 1),
    help="Where results on tiles are merged, drop those that overlap a better one by more.  [default: 0.3]",
)
@click.option("--format", metavar="NAME", help="The format of LABELS, where their content is ambiguous.")
@click.option("--results-format", metavar="NAME", help="The same for RESULTS.")
@reports
def command(results: Path, labels: Path, form: str, **options: Any) -> tuple["Document", bool]:
    """Give per-class AP and mAP at IoU 0.5, 0.75 and 0.5:0.95, by DOTA's rules.

    \b
    RESULTS  Task1_<class>.txt files in a folder or a zip, MMRotate's JSON,
             or Ultralytics' predictions.json or save_txt folder
    LABELS   DOTA's labelTxt, an Ultralytics data set, or anything else that --boxes takes

    Results on tiles, named like P0001__1024__824___0, are merged if the labels are of whole images.
    """
    from rotbench.annotations.reader import no_garbage_collection

    protect_data_set(labels, "'LABELS'")
    if options["classes"]:
        protect(Path(options["classes"]), "'--classes'")
    with progress() as update, no_garbage_collection():
        from rotbench.scoring import read_task1, score
        from rotbench.scoring.report import document

        task = read_task1(results, labels, **options)
        scores = score(task.detections, task.labels, form, update)
        gc.freeze()  # or PyTorch's objects are searched for cycles now and at exit, a tenth of the time
    return document(scores, task), True
