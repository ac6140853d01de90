import csv
import json
from itertools import product
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from rotbench.cli import main
from rotbench.curves import measure, pairs
from rotbench.curves.plots.scatter import draw_scatter
from rotbench.curves.plots.sweeps import draw_sweeps
from rotbench.losses.catalogue import RECORDS
from rotbench.losses.plot import styles
from rotbench.losses.under_test import resolve, resolve_all
from rotbench.output import canvas

TARGET = np.array(pairs.DEFAULT_TARGET)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(words):
    return CliRunner().invoke(main, ["curves", "--device", "cpu", *words.split()], catch_exceptions=False)


def by_name(target=TARGET):
    return {series.name: series for series in pairs.sweeps(np.array(target))}


@pytest.mark.parametrize("target", [TARGET, (7.0, -3.0, 20.0, 80.0, -2.0)])
def test_sweeps_have_the_iou_that_geometry_gives(target):
    angle, offset, size, length, aspect, boundary = by_name(target).values()
    shared = np.maximum(0, 1 - abs(offset.x))
    np.testing.assert_allclose(offset.iou, shared / (2 - shared), atol=1e-9)
    np.testing.assert_allclose(size.iou, np.minimum(size.x, 1 / size.x) ** 2)
    np.testing.assert_allclose(length.iou, np.minimum(length.x, 1 / length.x))
    np.testing.assert_allclose(np.interp([-180, 0, 90], angle.x, angle.iou), [1, 1, 1 / 7])
    np.testing.assert_allclose(aspect.target[:, 2:4].max(1) / aspect.target[:, 2:4].min(1), aspect.x)
    np.testing.assert_allclose(boundary.iou, np.interp(10, angle.x, angle.iou))
    assert np.ptp(boundary.target[:, 4]) > 3


def test_the_boundary_shows_the_jump_that_the_modulated_loss_removes():
    plain, modulated = measure.measure(resolve_all(["l1", "modulated_5p"]), [by_name()["boundary"]])
    np.testing.assert_allclose(modulated.values["boundary"], np.radians(10))
    np.testing.assert_allclose(np.ptp(plain.values["boundary"]), np.radians(160))


def test_a_loss_that_raises_leaves_a_marked_gap_and_needs_no_float64_or_gradient():
    def picky(pred, target):
        if (pred[:, 2] > 200).any():
            raise ValueError("too long")
        return torch.from_numpy(((pred - target) @ torch.eye(5)).abs().sum(1).numpy())

    length = by_name()["length"]
    (found,) = measure.measure([resolve(picky)], [length])
    expected = np.where(length.x > 2.5, np.nan, 80 * abs(length.x - 1))
    np.testing.assert_allclose(found.values["length"], expected, atol=1e-4)
    assert "too long" in found.fault.got
    _, _, crosses = draw_sweeps([length], [found], TARGET).axes[0].lines
    assert crosses.get_xdata().min() > 2.5


def test_curves_are_scaled_to_the_ideal_unless_raw():
    size = by_name()["size"]
    curves = measure.measure(resolve_all(["l1"]), [size])
    scaled, raw = (draw_sweeps([size], curves, TARGET, raw).axes[0].lines[1] for raw in (False, True))
    assert scaled.get_ydata().max() == pytest.approx(15 / 16)
    assert raw.get_ydata().max() == pytest.approx(2 * np.log(4))


def test_many_losses_each_have_a_style_of_their_own():
    labels = [*RECORDS, "kld:tau=1", *(f"mine.py:f{i}" for i in range(9))]
    assert len({(line["color"], line["linestyle"]) for line in styles(labels).values()}) == len(labels)
    assert styles(["kld"])["kld"] == styles(labels)["kld"]
    assert styles(["kld:tau=1"])["kld:tau=1"] == styles(["kld"])["kld"]


@pytest.mark.parametrize(("ours", "users", "rows"), [(5, 1, 1), (15, 0, 3), (15, 2, 3), (2, 9, 2)])
def test_a_users_loss_shares_axes_with_each_of_ours(ours, users, rows):
    records, names, size = list(RECORDS.values())[:ours], [f"f{i}" for i in range(users)], by_name()["size"]
    labels = [f"mine.py:{name}" for name in names] + [record.name for record in records]
    figure = draw_sweeps([size], [measure.Curves(label, {"size": size.x}, None) for label in labels], TARGET)
    panels = [{line.get_label() for line in axes.lines} for axes in figure.axes]
    assert len(panels) == rows
    for record, name in product(records, [*names, "1 − IoU"]):
        assert any({record.display_name, name} <= panel for panel in panels)


def test_the_scatter_puts_losses_of_any_size_on_one_scale_unless_raw():
    series = pairs.scattered(0)
    ideal = 1 - series.iou
    spiked = np.concatenate([[20], ideal[1:]])
    clouds = {"mine.py:large": 1000 * ideal, "l1": spiked, "mine.py:nothing": np.nan * ideal}
    curves = [measure.Curves(label, {series.name: values}, None) for label, values in clouds.items()]
    large, other, _ = draw_scatter(series, curves).axes
    np.testing.assert_allclose(large.collections[0].get_offsets()[:, 1], ideal)
    assert large.get_ylim() == other.get_ylim() == pytest.approx((-0.05, 1.2))
    assert "1 off the scale" in other.texts[0].get_text()
    large, other, _ = draw_scatter(series, curves, raw=True).axes
    assert other.get_ylim()[1] < 30 < 900 < large.get_ylim()[1]


def test_a_pdf_embeds_truetype_fonts_and_is_the_same_each_time():
    size = by_name()["size"]
    for name in ("a.pdf", "b.PDF"):
        canvas.save(draw_sweeps([size], [measure.Curves("kld", {"size": size.x}, None)], TARGET), Path(name))
    content = Path("a.pdf").read_bytes()
    assert content == Path("b.PDF").read_bytes()
    assert b"/FontFile2" in content
    assert b"/Type3" not in content
    assert b"/CreationDate" not in content


def test_a_users_label_is_drawn_as_written():
    size, label = by_name()["size"], r"_a$\frac$<b>"
    canvas.save(draw_sweeps([size], [measure.Curves(label, {"size": size.x}, None)], TARGET), Path("a.svg"))
    assert label in "".join(ElementTree.parse("a.svg").getroot().itertext())


def test_masks_are_the_boxes_ellipses():
    found = measure.masks(resolve("eel:k=1000", 200), pairs.near_miss(TARGET), TARGET)
    assert found.boxes["target"][2] / found.boxes["target"][3] == pytest.approx(4)
    for name, (x, y, w, h, _) in found.boxes.items():
        image = found.images[name]
        assert image.sum() == pytest.approx(np.pi * w * h / 4, rel=0.005)
        centre = [np.average(np.arange(200) + 0.5, weights=image.sum(axis)) for axis in (0, 1)]
        assert centre == pytest.approx([x, y], abs=0.1)


def test_with_no_file_named_it_draws_all_three_and_replaces_nothing():
    Path("curves-masks.png").write_text("mine")
    assert run("--loss l1").exit_code == 0
    assert Path("curves-masks.png").read_text() == "mine"
    for name in ("curves-2.png", "curves-2-scatter.png", "curves-2-masks.png"):
        assert Path(name).read_bytes().startswith(b"\x89PNG")


def test_a_page_holds_the_named_pictures():
    assert run("--loss l1 --scatter a.pdf --html a.html").exit_code == 0
    page = Path("a.html").read_text(encoding="utf-8")
    assert "Each loss against IoU" in page
    assert "one kind of error" not in page
    assert Path("a.pdf").read_bytes().startswith(b"%PDF")


def test_csv_and_json_hold_the_same_points_on_a_users_boxes():
    Path("boxes.csv").write_text("cx,cy,w,h,theta\n5,5,30,10,0.4\n9,9,0,0,0.2\n9,9,-5,4,0.2\n")
    assert run("--loss skew_iou --boxes boxes.csv --tsize 8 --csv out.csv --json out.json").exit_code == 0
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    data = json.loads(Path("out.json").read_text())
    assert (data["boxes_read"], data["options"]["target"]) == (3, [0, 0, 30, 10, 0.4])
    assert list(data["series"]) == [*by_name(), "scatter"]
    for name, series in data["series"].items():
        values = [float(row["value"]) for row in rows if row["series"] == name]
        assert values == series["values"]["skew_iou"]
        np.testing.assert_allclose(values, 1 - np.array(series["iou"]), atol=1e-9)
    assert sum(row["series"] == "target mask" for row in rows) == 64
    assert not list(Path().glob("*.png"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--plot a.jpg", ".png, .svg or .pdf"),
        ("--plot a.png --masks a.png", "both name"),
        ("--target 1,2,3", "five numbers"),
        ("--target 0,0,0,5,0", "sides"),
        ("--pred 0,0,5,5,0 --plot a.png", "--masks"),
        ("--loss math:sqrt", "TypeError"),
        ("--boxes flat.csv", "degenerate"),
    ],
)
def test_bad_input_is_one_line_and_draws_nothing(words, message):
    Path("flat.csv").write_text("cx,cy,w,h,theta\n5,5,30,0,0.4\n")
    result = run(words)
    assert (result.exit_code, result.output.count("\n")) == (2, 1)
    assert message in result.output
    assert [path.name for path in Path().iterdir()] == ["flat.csv"]


@pytest.mark.parametrize("target", [TARGET, (3, 4, 10, 50, -1)])
def test_gradients_are_the_slopes_of_the_curves(target):
    series = pairs.sweeps(np.array(target, float))
    smooth, exact = measure.measure(resolve_all(["kld:sqrt=false", "skew_iou"]), series, gradients=True)
    for one in series[:4]:
        along = np.log(one.x) if one.logarithmic else np.radians(one.x) if one.name == "angle" else one.x
        slope = np.gradient(smooth.values[one.name], along)
        assert smooth.gradients[one.name][1:-1] == pytest.approx(slope[1:-1], abs=0.01 * abs(slope).max())
    for one in series[4:]:
        assert exact.gradients[one.name] == pytest.approx(one.iou_slope(), rel=1e-3)


def test_gradients_are_drawn_and_saved():
    assert run("--loss l1 --gradients g.png --json out.json --csv out.csv").exit_code == 0
    saved = json.loads(Path("out.json").read_text())["series"]["angle"]["gradients"]["l1"]
    assert (saved[0], saved[-1]) == (-1, 1)
    assert next(csv.DictReader(Path("out.csv").read_text().splitlines()))["gradient"] == "-1.0"
    assert [path.name for path in Path().glob("*.png")] == ["g.png"]


def test_rounding_noise_is_not_drawn_as_a_gradient():
    square = np.array([0, 0, 20, 20, 0.3])
    series = pairs.sweeps(square)
    curves = measure.measure(resolve_all(["kfiou"]), series, gradients=True)
    figure = draw_sweeps(series, curves, square, gradients=True)
    peaks = {
        one.name: abs(axes.lines[1].get_ydata()).max() for one, axes in zip(series, figure.axes, strict=False)
    }
    assert peaks["angle"] < 1e-6  # KFIoU cannot turn a square.
    assert peaks["offset"] > 0.1
