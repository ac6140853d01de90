"""The protocols against the tools that they reproduce: pycocotools and MMRotate's DOTAMetric."""

import json
from dataclasses import replace
from multiprocessing import dummy

import numpy as np
import pytest
import shapely
import torch
from click.testing import CliRunner

from rotbench.annotations.task1 import write_labels
from rotbench.cli import main
from rotbench.scoring import PROTOCOLS, score
from rotref.corners import box_corners
from tests.rotbench.scoring.scenes import crowded_scene
from tests.rotloss.integrations.frameworks import prepare_mmrotate

prepare_mmrotate()

from mmrotate.datasets import DOTADataset  # noqa: E402
from mmrotate.evaluation import DOTAMetric  # noqa: E402
from mmrotate.evaluation.functional import mean_ap  # noqa: E402
from mmrotate.structures.bbox import qbox2rbox  # noqa: E402
from pycocotools.coco import COCO  # noqa: E402
from pycocotools.cocoeval import COCOeval  # noqa: E402

CLASSES = ("plane", "ship", "harbor")


def rotbench_score(tmp_path, *arguments):
    outcome = CliRunner().invoke(main, ["score", *map(str, arguments), "--json", str(tmp_path / "out.json")])
    assert outcome.exit_code == 0, outcome.output
    return json.loads((tmp_path / "out.json").read_text())


def coco_records(side):
    rows = zip(side.images.tolist(), side.classes.tolist(), side.boxes, box_corners(side.boxes), strict=True)
    return [
        {
            "image_id": image + 1,
            "category_id": kind + 1,
            "bbox": [*(box[:2] - box[2:4] / 2), *box[2:4]],
            "segmentation": [corners.tolist()],
            "area": box[2] * box[3],
        }
        for image, kind, box, corners in rows
    ]


def write_coco(folder, detections, labels):
    true = [
        record | {"id": row + 1, "iscrowd": int(labels.ignored[row]), "difficult": int(labels.difficult[row])}
        for row, record in enumerate(coco_records(labels))
    ]
    images = [{"id": number, "file_name": f"{number}.png"} for number in (3, 1, 4, 2)]
    categories = [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)]
    content = {"info": {}, "images": images, "categories": categories, "annotations": true}
    (folder / "labels.json").write_text(json.dumps(content))
    found = zip(coco_records(detections), detections.scores, strict=True)
    (folder / "results.json").write_text(json.dumps([record | {"score": value} for record, value in found]))
    return folder / "results.json", folder / "labels.json"


class PolygonEval(COCOeval):
    """pycocotools has no IoU for rotated boxes, so Shapely supplies that and nothing else."""

    def computeIoU(self, image, category):
        true = self._gts[image, category]
        found = sorted(self._dts[image, category], key=lambda record: -record["score"])
        found = found[: self.params.maxDets[-1]]
        a, b = (
            shapely.polygons(np.reshape([record["segmentation"] for record in side], (-1, 4, 2)))
            for side in (found, true)
        )
        shared, own = shapely.area(shapely.intersection(a[:, None], b)), shapely.area(a)[:, None]
        is_crowd = [record["iscrowd"] for record in true]
        return shared / np.where(is_crowd, own, own + shapely.area(b) - shared)


def pycocotools_ap(evaluator, results, labels, limit):
    """Return the AP at each threshold and for each class."""
    true = COCO(labels)
    evaluation = evaluator(true, true.loadRes(str(results)), "bbox")
    evaluation.params.maxDets = [limit]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][..., 0, 0].mean(axis=1)


@pytest.mark.parametrize("limit", [100, 20])
@pytest.mark.parametrize("digits", [1, 12], ids=["tied scores", "distinct scores"])
@pytest.mark.parametrize("evaluator", [COCOeval, PolygonEval], ids=["upright", "rotated"])
def test_the_coco_protocol_gives_what_pycocotools_gives(tmp_path, evaluator, digits, limit):
    detections, labels = crowded_scene(digits + limit, evaluator is COCOeval, digits)
    files = write_coco(tmp_path, detections, labels)
    expected = pycocotools_ap(evaluator, *files, limit)
    assert 0.2 < expected[0].min() < expected[0].max() < 1

    data = rotbench_score(tmp_path, *files, "--protocol", "coco", "--max-detections", limit)
    got = [list(data["classes"][name]["ap_by_iou"].values()) for name in CLASSES]
    np.testing.assert_allclose(np.transpose(got), expected, atol=1e-12)
    in_memory = score(detections, labels, protocol=replace(PROTOCOLS["coco"], max_detections=limit))
    assert in_memory.map50_95 == pytest.approx(expected.mean(), abs=1e-12)
    assert abs(score(detections, labels, "101-point").map50_95 - expected.mean()) > 1e-3


def mmrotate_predictions(detections, names):
    """Return what a model's test step gives to the metric, by the name of each image."""
    columns = {"bboxes": detections.boxes, "scores": detections.scores}
    columns = {key: torch.tensor(values, dtype=torch.float32) for key, values in columns.items()}
    columns["labels"] = torch.tensor(detections.classes)
    return {
        name: {key: column[detections.images == number] for key, column in columns.items()}
        for number, name in enumerate(names)
    }


def run_dota_metric(samples, **settings):
    metric = DOTAMetric(**settings)
    metric.dataset_meta = {"classes": CLASSES}
    metric.process([], samples)
    return metric.compute_metrics(metric.results)


def labelled_samples(folder, predictions, diff_thr):
    """Load the labels as MMRotate's configs do: with DOTADataset, and converted to rotated boxes."""
    data_set = DOTADataset(
        ann_file=str(folder), metainfo={"classes": CLASSES}, diff_thr=diff_thr, test_mode=True
    )
    for info in map(data_set.get_data_info, range(len(data_set))):
        boxes, kinds, ignored = (
            torch.tensor([item[key] for item in info["instances"]])
            for key in ("bbox", "bbox_label", "ignore_flag")
        )
        true, others = (
            {"bboxes": qbox2rbox(boxes)[ignored == i], "labels": kinds[ignored == i]} for i in (0, 1)
        )
        yield {
            "img_id": info["img_id"],
            "gt_instances": true,
            "ignored_instances": others,
            "pred_instances": predictions[info["img_id"]],
        }


@pytest.mark.parametrize(
    ("diff_thr", "eval_mode", "options"),
    [(100, "11points", []), (100, "area", ["--form", "area"]), (0, "11points", ["--difficult", "ignore"])],
)
def test_the_mmrotate_protocol_gives_what_dota_metric_gives(
    tmp_path, monkeypatch, diff_thr, eval_mode, options
):
    monkeypatch.setattr(mean_ap, "get_context", lambda method: dummy)  # threads in place of four processes
    detections, labels = crowded_scene(diff_thr)
    # Like DOTA's own labels, these quadrilaterals are not quite rectangles.
    quads = box_corners(labels.boxes) + np.random.default_rng(0).normal(0, 1, (150, 8))
    names, folder = [f"P{number}" for number in range(4)], tmp_path / "labels"
    folder.mkdir()
    for number, name in enumerate(names):
        rows = labels.images == number
        write_labels(
            folder / f"{name}.txt",
            quads[rows],
            np.array(CLASSES)[labels.classes[rows]],
            labels.difficult[rows].astype(int),
        )
    samples = list(labelled_samples(folder, mmrotate_predictions(detections, names), diff_thr))
    expected = {
        iou: run_dota_metric(
            samples, iou_thrs=iou, eval_mode=eval_mode, outfile_prefix=str(tmp_path / "found")
        )["mAP"]
        for iou in (0.5, 0.75)
    }

    files = tmp_path / "found.bbox.json", folder, "--classes", ",".join(CLASSES)
    data = rotbench_score(tmp_path, *files, "--protocol", "mmrotate", *options)
    assert {0.5: data["map50"], 0.75: data["map75"]} == pytest.approx(expected, abs=1e-6)
    assert abs(rotbench_score(tmp_path, *files, *options)["map75"] - expected[0.75]) > 1e-3


def test_the_mmrotate_protocol_merges_tiles_as_dota_metric_does(tmp_path):
    detections, labels = crowded_scene(0)
    # MMRotate writes merged scores with two decimals, and these stay distinct within a class.
    scores = np.zeros(400)
    for kind in range(3):
        rows = np.flatnonzero(detections.classes == kind)[:100]
        scores[rows] = np.linspace(1, 0.01, 100)[: len(rows)]
    detections = type(detections)(*(column[scores > 0] for column in detections._replace(scores=scores)))
    names = ["A__1024__0___0", "A__1024__20___0", "A__1024__0___30", "B__1024__0___0"]
    samples = [
        {"img_id": name, "gt_instances": {}, "ignored_instances": {}, "pred_instances": found}
        for name, found in mmrotate_predictions(detections, names).items()
    ]
    run_dota_metric(samples, format_only=True, outfile_prefix=str(tmp_path / "tiles"))
    run_dota_metric(samples, format_only=True, merge_patches=True, outfile_prefix=str(tmp_path / "merged"))
    (folder := tmp_path / "labels").mkdir()
    for name, number in (("A", 0), ("B", 3)):
        rows = labels.images == number
        kinds = np.array(CLASSES)[labels.classes[rows]]
        write_labels(
            folder / f"{name}.txt", box_corners(labels.boxes[rows]), kinds, np.zeros(rows.sum(), int)
        )

    expected = rotbench_score(tmp_path, tmp_path / "merged/merged.zip", folder, "--protocol", "mmrotate")
    on_tiles = tmp_path / "tiles.bbox.json", folder, "--classes", ",".join(CLASSES)
    data = rotbench_score(tmp_path, *on_tiles, "--protocol", "mmrotate")
    assert expected["map50"] > 0
    assert data["classes"] == expected["classes"]
    assert rotbench_score(tmp_path, *on_tiles)["detections"] > data["detections"]
