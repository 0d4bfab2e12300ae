"""End-to-end tests of commands that load other projects' weights or project files."""

import hashlib
import json
import re
import shlex
import shutil

import pytest
import torch
import yaml

from efficientdet.weights import model_zoo
from efficientdet.weights.checkpoint import load_checkpoint
from tests.support import ROOT, TINY_BACKBONE, cli
from tests.weights.other_projects import yaed_weights

pytestmark = pytest.mark.slow

# Only the last line is not YAED's: it keeps the test short.
YAED_PROJECT = """\
project_name: toys  # a comment
train_set: train
val_set: val
num_gpus: 1

mean: [ 0.485, 0.456, 0.406 ]
std: [ 0.229, 0.224, 0.225 ]

anchors_scales: '[2 ** 0, 2 ** (1.0 / 3.0), 2 ** (2.0 / 3.0)]'
anchors_ratios: '[(0.7, 1.4), (1.0, 1.0), (1.5, 0.7)]'

obj_list: [ 'circle', 'square',
            'triangle' ]
image_size: 64
"""


def run_command(line):
    _, script, *args = shlex.split(line)
    result = cli(script.removesuffix(".py"), *args)
    assert result.returncode == 0, result.stderr
    return result


def changed_parts(before, after):
    """Return which of the backbone, the BiFPN and the two heads have changed weights."""
    return {
        name.split(".")[0]
        for name, tensor in after.model.items()
        if name.endswith("weight") and ".predict." not in name and not torch.equal(tensor, before.model[name])
    }


@pytest.fixture
def yaed_folder(tmp_path, monkeypatch, few_shapes, yaed_coco_file):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(few_shapes, "datasets/toys")
    for folder in ("projects", "weights"):
        (tmp_path / folder).mkdir()
    shutil.copy(yaed_coco_file, "weights")
    (tmp_path / "projects/toys.yml").write_text(YAED_PROJECT)
    return tmp_path


def test_yaeds_two_stages_and_its_eval(yaed_folder, yaed_coco_file):
    run_command(
        "python train.py -c 0 -p toys --head_only True --lr 5e-3 --batch_size 32 "
        "--load_weights weights/efficientdet-d0.pth  --num_epochs 10 --save_interval 100"
    )
    (run,) = (yaed_folder / "logs/toys").iterdir()
    heads = load_checkpoint(run / "last.pth")
    assert (heads.step, changed_parts(load_checkpoint(yaed_coco_file), heads)) == (10, {"class_head", "box_head"})
    assert (heads.spec.anchors.ratios, heads.spec.zero_pool_padding) == (((0.7, 1.4), (1, 1), (1.5, 0.7)), True)

    run_command(
        "python train.py -c 0 -p toys --head_only False --lr 1e-3 --batch_size 16 "
        "--load_weights last  --num_epochs 16 --save_interval 100"
    )
    whole = load_checkpoint(run / "last.pth")
    assert (whole.step, whole.settings["lr"]) == (16, 1e-3)
    assert changed_parts(heads, whole) == {"backbone", "bifpn", "class_head", "box_head"}

    scored = run_command(f"python eval.py -c 0 -p toys -w logs/toys/{run.name}/best.pth --json")
    assert list(json.loads(scored.stdout)["per_class"]) == ["circle", "square", "triangle"]


def test_a_run_of_yaeds_is_scored_used_and_resumed(yaed_folder):
    logs = yaed_folder / "logs/toys"
    logs.mkdir(parents=True)
    torch.save(yaed_weights(0, 3), logs / "efficientdet-d0_9_100.pth")
    (logs / "efficientdet-d0_8_90.pth").write_text("older, so never opened")
    before = (logs / "efficientdet-d0_9_100.pth").read_bytes()
    model = "-c 0 -p toys -w logs/toys/efficientdet-d0_9_100.pth"

    run_command(f"python eval.py {model} --nms_threshold 0.5 --cuda True --device 0 --float16 False --override True")
    run_command(f"efficientdet predict {model} datasets/toys/val --output out --threshold 0.01")
    detections = json.loads((yaed_folder / "out/predictions.json").read_text())
    assert detections and {(x["label"], x["category_id"]) for x in detections} <= {
        ("circle", 1),
        ("square", 2),
        ("triangle", 3),
    }

    result = run_command("python train.py -c 0 -p toys --batch_size 16 --load_weights last --num_epochs 11 --json")
    assert "Loaded: the whole network" in result.stderr
    assert json.loads(result.stdout)["step"] == 102
    assert (logs / "efficientdet-d0_9_100.pth").read_bytes() == before


def test_fine_tuning_from_the_download(server, coco_file, few_shapes, tmp_path, monkeypatch):
    name = f"tf_efficientdet_d0_34-{hashlib.sha256(coco_file.read_bytes()).hexdigest()[:8]}.pth"
    monkeypatch.setattr(model_zoo, "COCO_FILES", {"d0": name})
    train = ["train", "--data", few_shapes, "--image_size", 64, "--num_epochs", 1, "--cache_dir", tmp_path]

    refused = cli(*train, "--pretrained", "coco", "--output", tmp_path / "run")
    assert (refused.returncode, "HTTP 404" in refused.stderr) == (2, True)

    server.files[name] = coco_file.read_bytes()
    # Fitted anchors would rescale the box head's last layer.
    result = cli(*train, "--lr", 1e-4, "--anchor_scale", 4, "--output", tmp_path / "run")
    assert (result.returncode, result.stdout.count("Starting from effdet's D0")) == (0, 1), result.stderr
    published, tuned = load_checkpoint(tmp_path / "weights" / name), load_checkpoint(tmp_path / "run/best.pth")
    assert changed_parts(published, tuned) == {"backbone", "bifpn", "class_head", "box_head"}
    for kernel in ("backbone.body.conv_stem.weight", "box_head.predict.weight"):
        torch.testing.assert_close(tuned.model[kernel], published.model[kernel], atol=1e-3, rtol=0)


def as_coco(dataset, folder, splits, categories):
    """Copy `dataset` with COCO's file names, and with these (id, name) `categories`."""
    (folder / "annotations").mkdir(parents=True)
    for split in splits:
        shutil.copytree(dataset / split, folder / f"{split}2017")
        labels = json.loads((dataset / f"annotations/instances_{split}.json").read_text())
        labels["categories"] = [{"id": number, "name": name} for number, name in categories]
        for annotation in labels["annotations"]:
            annotation["category_id"] = categories[annotation["category_id"] - 1][0]
        (folder / f"annotations/instances_{split}2017.json").write_text(json.dumps(labels))


COCO_CATEGORIES = [(1, "person"), (13, "stop sign"), (90, "toothbrush")]


def test_the_documented_check_of_the_released_weights(coco_network, few_shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    as_coco(few_shapes, tmp_path / "datasets/coco", ["val"], COCO_CATEGORIES)
    weights = coco_network.state_dict()
    only_label_12 = torch.where(torch.arange(810) % 90 == 12, 5.0, -50.0)
    torch.save(weights | {"class_net.predict.conv_pw.bias": only_label_12}, model_zoo.COCO_FILES["d0"])
    (command,) = re.findall(r"^efficientdet eval -p coco .*", (ROOT / "docs/migrating.md").read_text(), re.MULTILINE)
    run_command(f"{command} --image_size 128 --output scored")
    assert {each["category_id"] for each in json.loads((tmp_path / "scored/detections.json").read_text())} == {13}


def test_the_coco_project_follows_the_paper(few_shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    as_coco(few_shapes, tmp_path / "datasets/coco", ["train", "val"], COCO_CATEGORIES)
    small = f"--backbone {TINY_BACKBONE} --pretrained none --image_size 64 --num_gpus 0"
    run_command(f"efficientdet train -p coco -c 0 --batch_size 16 {small} --max_time 0.001 --output run")
    paper = {
        "optim": "sgd",
        "lr": 0.08 * 16 / 64,
        "backbone_lr_factor": 1,
        "warmup_epochs": 1,
        "num_epochs": 300,
        "weight_decay": 4e-5,
        "clip_norm": 10,
        "ema_decay": 0.9998,
        "freeze_bn": False,
        "flip": 0.5,
        "scale_jitter": [0.1, 2],
        "mosaic": 0,
        "color_jitter": 0,
        "vertical_flip": 0,
        "anchor_scale": 4,
        "anchors_ratios": [[1, 1], [1.4, 0.7], [0.7, 1.4]],
    }
    resolved = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert {key: resolved[key] for key in paper} == paper


@pytest.mark.parametrize("every_line", [False, True])
def test_the_custom_project_works_as_it_stands_and_with_every_line_in_use(
    few_shapes, tmp_path, monkeypatch, every_line
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(few_shapes, "datasets/custom")
    text = (ROOT / "configs/custom.yml").read_text()
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/mine.yml").write_text(re.sub(r"(?m)^# (?=[a-z_]+: )", "", text) if every_line else text)
    classes = json.loads(run_command("efficientdet check -p mine --json").stdout)["classes"]
    assert classes == ["circle", "square", "triangle"][: 2 if every_line else 3]
