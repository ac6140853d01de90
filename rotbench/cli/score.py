"""The command `rotbench score`."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rotbench.cli.boxes import image_size_option, protect_data_set
from rotbench.cli.output import progress, protect, reports

if TYPE_CHECKING:
    from rotbench.output.tables import Document


@click.command(
    "score",
    short_help="Compute the AP and mAP of a detector's result files.",
    epilog="\b\nExamples:\n  rotbench score Task1.zip DOTA/val/labelTxt\n"
    "  rotbench score predictions.json data.yaml --protocol coco",
)
@click.argument("results", type=click.Path(exists=True, path_type=Path))
@click.argument("labels", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--protocol",
    type=click.Choice(["dota", "mmrotate", "coco"], case_sensitive=False),
    default="dota",
    help="Score by the rules of DOTA's Task 1, MMRotate's DOTAMetric or pycocotools. The next four options"
    " each override one rule.",
)
@click.option(
    "--form",
    type=click.Choice(["11-point", "101-point", "area"], case_sensitive=False),
    help="Average the precision at 11 or 101 recall levels, or take the area under the whole curve."
    "  [default: 11-point; 101-point for coco]",
)
@click.option(
    "--difficult",
    type=click.Choice(["ignore", "count"], case_sensitive=False),
    help="Whether objects that are marked as difficult are ignored, or count like all others."
    "  [default: ignore; count for mmrotate and coco]",
)
@click.option(
    "--merge-iou",
    type=click.FloatRange(0, 1),
    help="IoU threshold of the NMS that merges detections on overlapping tiles."
    "  [default: 0.3; 0.1 for mmrotate]",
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
    help="Names of classes 0, 1, …, as a comma-separated list, a classes.txt or a data set's YAML."
    " They are needed if one side has class numbers and the other has only names.",
)
@click.option(
    "--first-class",
    type=click.IntRange(0, 1),
    metavar="0|1",
    help="Number of the first class in RESULTS.  [default: recognised from the file]",
)
@click.option(
    "--split",
    metavar="NAME",
    help="Split of LABELS to score against: train, val, test, trainval or all."
    "  [default: the one that holds the results' images]",
)
@image_size_option
@click.option(
    "--format",
    metavar="NAME",
    help="Format of LABELS, such as dota or coco.  [default: recognised from the content]",
)
@click.option(
    "--results-format",
    metavar="NAME",
    help="Format of RESULTS, such as task1.  [default: recognised from the content]",
)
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
    """Compute the average precision (AP) of a detector's results against their labels.

    The report has each class's AP and their mean (mAP) at IoU 0.5, at IoU 0.75, and averaged over the
    thresholds from 0.5 to 0.95.

    RESULTS is a folder or zip of Task1_<class>.txt files, a JSON file from MMRotate, Ultralytics or
    yolov5_obb, or a folder that Ultralytics wrote with save_txt.

    LABELS is a folder of DOTA labels, an Ultralytics data set, or annotations in any other supported format.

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
        # Without this, the garbage collector spends a tenth of the run time on PyTorch's objects.
        gc.freeze()
    return document(scores, task, rules), True
