import ast
import importlib.util
import io
import json
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import Image

import efficientdet
from efficientdet.config.model_paths import resolve_model_path
from efficientdet.exporters.bundle import detector_source, write_bundle
from efficientdet.weights.checkpoint import load_checkpoint, save_checkpoint
from tests.examples import blocks
from tests.exporters.bundles import detector_process, run_detector
from tests.inference.media import assert_same, predictions_in, save_rotated, shape_images
from tests.support import ROOT, cli, environment

FILES = ["README.md", "detector.py", "model.onnx", "model.onnx.json", "requirements.txt"]


def with_metadata(source, target, **values):
    model = onnx.load(source)
    properties = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, properties | {key: json.dumps(value) for key, value in values.items()})
    onnx.save(model, target)
    return target


@pytest.fixture(scope="module")
def bundle(exported_onnx, tmp_path_factory):
    folder = tmp_path_factory.mktemp("device")
    model = with_metadata(exported_onnx, folder / "levels.onnx", dark_level=7000, white_level=8020)
    assert efficientdet.export(model, bundle=folder / "bundle").to_dict()["bundle"] == str(folder / "bundle")
    return folder / "bundle"


@pytest.fixture(scope="module")
def module(bundle):
    """detector.py, imported by its path."""
    spec = importlib.util.spec_from_file_location("bundled", bundle / "detector.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def images(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    first, second, third = shape_images(shapes, 3)
    Image.fromarray(np.hstack([first, second, third])).save(folder / "wide.png")
    save_rotated(third.resize((300, 250)), folder / "rotated.jpg")
    Image.fromarray(np.asarray(first.convert("L"), np.uint16) * 4 + 7000).save(folder / "deep.png")
    return sorted(folder.iterdir())


@pytest.mark.parametrize(
    "flags", [["--conf", 0.02], ["--tile", 96], ["--threshold", "per_class,circle=0.02", "--classes", "circle,square"]]
)
def test_it_prints_what_predict_writes(bundle, images, flags, tmp_path):
    options = "--output", tmp_path, "--draw", False, "--batch_size", 1
    assert cli("predict", "-w", bundle / "model.onnx", *images, *flags, *options).returncode == 0
    printed = run_detector(bundle, *images, *flags, "--num_threads", 1)
    expected = predictions_in(tmp_path)
    assert len(expected) >= 3 and [list(entry) for entry in printed] == [list(entry) for entry in expected]
    for actual, wanted in zip(printed, expected, strict=True):
        close = {key: pytest.approx(wanted[key], abs=tolerance) for key, tolerance in (("box", 0.02), ("score", 1e-5))}
        assert actual == wanted | close


def test_it_takes_every_kind_of_image_from_several_threads(module, images, detector):
    bundled = module.Detector(threshold=0.1, num_threads=1)
    deep, rotated, _ = images
    upright = np.asarray(Image.open(rotated).transpose(Image.Transpose.ROTATE_270))
    kinds = [
        rotated,
        str(rotated),
        rotated.read_bytes(),
        io.BytesIO(rotated.read_bytes()),
        Image.open(rotated),
        upright,
    ]
    with ThreadPoolExecutor(3) as pool:
        for entries in pool.map(bundled.predict, kinds):
            assert entries
            assert_same(entries, detector.predict(upright, threshold=0.1))
    gray = ((np.asarray(Image.open(deep)) - 7000) // 4).astype(np.uint8)
    weak = module.Detector(threshold=0.02, num_threads=1)
    assert weak.predict(deep) == weak.predict(gray) != []


def test_bad_input_gets_one_message(bundle, module, images, tmp_path):
    (tmp_path / "cut.jpg").write_bytes(images[1].read_bytes()[:900])
    result = detector_process(bundle, tmp_path / "cut.jpg", tmp_path / "missing.jpg", tmp_path)
    assert (result.returncode, result.stdout) == (2, "") and len(result.stderr.splitlines()) == 3
    assert all(cause in result.stderr for cause in ("cannot be read", "no such file", "is a folder"))
    assert run_detector(bundle, tmp_path / "cut.jpg", images[0], "--threshold", 1) == []
    for options, message in (
        ({"threshold": 30}, "from 0 to 1"),
        ({"classes": ["cirle"]}, "Did you mean 'circle'"),
        ({"tile": 5}, "at least 32"),
        ({"num_threads": 0}, "at least 1"),
        ({"model": "best.pth"}, "give an .onnx"),
        ({"model": tmp_path / "gone.onnx"}, "cannot be read"),
    ):
        with pytest.raises(module.InputError, match=message):
            module.Detector(**options)
    with pytest.raises(module.InputError, match="is not an image"):
        module.Detector().predict(None)


def test_the_web_service_of_the_manual(bundle, module, images, monkeypatch):
    monkeypatch.setitem(sys.modules, "bundle.detector", module)
    (example,) = (text for _, text in blocks(ROOT / "docs/deployment.md") if "Flask" in text)
    exec(example, names := {"__name__": __name__})
    client = names["app"].test_client()
    form = "application/x-www-form-urlencoded"  # as curl sends it
    response = client.post("/detect", data=images[1].read_bytes(), content_type=form)
    assert response.json == module.Detector().predict(images[1]) != []
    refusal = client.post("/detect", data=str(images[1]), content_type=form)
    assert refusal.status_code == 400 and "is not an image" in refusal.json["error"]


def test_the_readme_describes_the_model(bundle, trained_run, exported_onnx, tmp_path):
    checkpoint = load_checkpoint(trained_run.best)
    readme = (bundle / "README.md").read_text()
    assert f"mAP50-95 {checkpoint.provenance.AP:.3f}" in readme
    rows = [line.split() for line in readme.splitlines()[-3:]]
    spec = checkpoint.spec
    assert rows == [[name, f"{own:.3f}"] for name, own in zip(spec.classes, spec.class_thresholds, strict=True)]
    assert not any(str(path) in (bundle / name).read_text() for name in FILES[:2] for path in (ROOT, bundle))

    odd = {"classes": ["<b>", "", "a\n# 猫"], "class_thresholds": None, "provenance": None}
    efficientdet.export(with_metadata(exported_onnx, tmp_path / "odd.onnx", **odd), bundle=tmp_path)
    readme = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert readme.endswith("    <b>\n    a\\n# 猫\n") and "Not stored" in readme


def test_only_an_unchanged_bundle_is_replaced(bundle, exported_onnx, trained_run, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    requirements = folder / "requirements.txt"
    requirements.write_bytes(requirements.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("export", "-w", exported_onnx, "--bundle", folder).returncode == 0
    assert sorted(file.name for file in folder.iterdir()) == FILES
    assert (folder / "model.onnx").read_bytes() == exported_onnx.read_bytes()
    requirements.write_text(requirements.read_text() + "flask\n")
    for flags, message in (
        (["-w", trained_run.best], "requirements.txt, which it did not write or which has been edited"),
        (["-w", trained_run.best, "--format", "pt2"], "--format onnx or tflite"),
        (["-w", trained_run.best, "--output", tmp_path / "m.onnx"], "cannot be used together"),
        (["-w", exported_onnx, "--precision", "int8"], "--precision cannot change it"),
        (["-w", exported_onnx, "--image_size", 64], "--image_size cannot change it"),
    ):
        result = cli("export", *flags, "--bundle", folder)
        assert result.returncode == 2 and message in result.stderr
    assert requirements.read_text().endswith("flask\n")


def test_the_folder_stands_for_the_model_that_it_runs(bundle, exported_onnx, trained_run, images, tmp_path):
    folder = tmp_path / "bundle"
    folder.mkdir()
    shutil.copy(bundle / "model.onnx.json", folder / "model.tflite.json")
    (folder / "model.tflite").write_bytes(b"an earlier export")
    write_bundle(folder / "model.tflite")
    result = cli("export", "-w", bundle, "--bundle", folder)
    assert result.returncode == 0 and f"no longer uses {folder / 'model.tflite'}" in result.stderr
    assert (folder / "model.tflite").read_bytes() == b"an earlier export"
    assert efficientdet.info(folder).to_dict()["file"] == str(folder / "model.onnx")
    assert cli("predict", "-w", folder, images[1], "--output", tmp_path, "--draw", False).returncode == 0
    assert predictions_in(tmp_path)
    assert_same(predictions_in(tmp_path), efficientdet.load(exported_onnx).predict(images[1]))

    shutil.copy(trained_run.best, folder)  # A run folder stays one if a bundle is written into it.
    assert resolve_model_path(folder) == folder / "best.pth"


def test_detector_py_is_python_3_9_and_defines_each_name_once():
    tree = ast.parse(detector_source("model.tflite"), feature_version=(3, 9))
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    names += [target.id for node in tree.body if isinstance(node, ast.Assign) for target in node.targets]
    assert [name for name, count in Counter(names).items() if count > 1] == []
    assert not any(isinstance(node, ast.keyword) and node.arg == "strict" for node in ast.walk(tree))
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F,FA", "--target-version", "py39", "-"]
    result = subprocess.run(lint, input=detector_source("model.tflite"), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_predict_and_load_do_not_import_torch_for_an_export(exported_onnx, images, tmp_path):
    script = f"""
import sys
sys.modules["torch"] = None
import efficientdet, efficientdet.cli
model, image = {str(exported_onnx)!r}, {str(images[1])!r}
efficientdet.load(model).predict(image).draw()
sys.exit(efficientdet.cli.main(["predict", "-w", model, image, "--coco", "--tile", "200"]))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment(), capture_output=True)
    assert result.returncode == 0 and predictions_in(tmp_path / "predictions"), result.stderr


@pytest.mark.slow
def test_a_checkpoint_becomes_a_bundle_with_a_fixed_batch_and_tiles(trained_run, images, tmp_path):
    checkpoint = load_checkpoint(trained_run.best)
    save_checkpoint(tmp_path / "tiled.pth", replace(checkpoint, spec=replace(checkpoint.spec, tile=96)))
    result = cli("export", "-w", tmp_path / "tiled.pth", "--raw", "--batch_size", 2, "--bundle", tmp_path / "bundle")
    assert result.returncode == 0 and "README.md" in result.stdout, result.stderr
    expected = efficientdet.load(tmp_path / "tiled.pth", device="cpu").predict(images[2])
    assert len(expected) >= 3
    assert_same(run_detector(tmp_path / "bundle", images[2]), expected)
