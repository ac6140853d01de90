"""rotbench score"""

import gc
from dataclasses import replace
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
    "--protocol",
    type=click.Choice(["dota", "mmrotate", "coco"], case_sensitive=False),
    default="dota",
    help="Score by the rules of DOTA's Task 1, MMRotate's DOTAMetric or pycocotools. The next four options"
    " override single rules.",
)
@click.option(
    "--form",
    type=click.Choice(["11-point", "101-point", "area"], case_sensitive=False),
    help="Average the precision at 11 or 101 recalls, or take the area under the whole curve."
    "  [default: 11-point; 101-point for coco]",
)
@click.option(
    "--difficult",
    type=click.Choice(["ignore", "count"], case_sensitive=False),
    help="Whether difficult objects count like any other.  [default: ignore; count for mmrotate and coco]",
)
@click.option(
    "--merge-iou",
    type=click.FloatRange(0, 1),
    help="IoU threshold of the NMS that merges results on tiles.  [default: 0.3; 0.1 for mmrotate]",
)
@click.option(
    "--max-detections",
    type=click.IntRange(1),
    metavar="N",
    help="Keep only the N best detections per image and class.  [default: all; 100 for coco]",
)
@click.option(
    "--classes",
    metavar="FILE|A,B,…",
    help="The names of classes 0, 1, …, where one side has numbers: a list, a classes.txt or a YAML.",
)
@click.option(
    "--first-class",
    type=click.IntRange(0, 1),
    metavar="0|1",
    help="The number that RESULTS give their first class, where the file does not show it.",
)
@click.option(
    "--split",
    metavar="NAME",
    help="The split of LABELS to score against: train, val, test, trainval or all."
    "  [default: the one that holds the results' images]",
)
@image_size_option
@click.option("--format", metavar="NAME", help="The format of LABELS, where their content is ambiguous.")
@click.option("--results-format", metavar="NAME", help="The format of RESULTS, where it is ambiguous.")
@reports
def command(
    results: Path,
    labels: Path,
    protocol: str,
    form: str | None,
    difficult: str | None,
    max_detections: int | None,
    **options: Any,
) -> tuple["Document", bool]:
    """Give per-class AP and mAP at IoU 0.5, 0.75 and 0.5:0.95.

    \b
    RESULTS  Task1_<class>.txt files in a folder or a zip, the JSON results of
             MMRotate, Ultralytics or yolov5_obb, or a save_txt folder
    LABELS   DOTA's labelTxt, an Ultralytics data set, or anything else that
             --boxes takes

    Results on tiles, named like P0001__1024__824___0, are merged if the labels are of whole images.
    """
    from rotbench.annotations.reader import no_garbage_collection

    protect_data_set(labels, "'LABELS'")
    if options["classes"]:
        protect(Path(options["classes"]), "'--classes'")
    with progress() as update, no_garbage_collection():
        from rotbench.scoring import PROTOCOLS, read_task1, score
        from rotbench.scoring.report import document

        overrides: dict[str, Any] = {
            "form": form,
            "count_difficult": difficult and difficult == "count",
            "merge_iou": options["merge_iou"],
            "max_detections": max_detections,
        }
        rules = replace(PROTOCOLS[protocol], **{key: x for key, x in overrides.items() if x is not None})
        task = read_task1(results, labels, protocol=rules, **options)
        scores = score(task.detections, task.labels, progress=update, protocol=rules)
        gc.freeze()  # or PyTorch's objects are searched for cycles now and at exit, a tenth of the time
    return document(scores, task, rules), True
