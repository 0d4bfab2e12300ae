from tests.data import exports as x
from tests.training.runs import train


def test_routine_notes_share_one_line_before_the_one_about_masked_classes(tmp_path):
    sources = []
    for seed, classes in enumerate([("cat", "kitten"), ("cat", "kitten", "owl")]):
        objects = [(name, 9 * n, 5, 9 * n + 30, 40) for n, name in enumerate(classes)]
        images = [x.LabeledImage(f"{name}.png", (64, 64), objects, 50 * seed + ord(name)) for name in "acegikmoqsuwy"]
        sources.append(x.yaed(tmp_path / f"round{seed}", {"train": images}, classes=classes))
    (project := tmp_path / "pets.yml").write_text("data: [round0, round1]\nclass_map: {kitten: cat}\n")
    lines = train(None, tmp_path / "run", project=project, max_time=0.001).stdout.splitlines()
    (routine,) = (line for line in lines if "held out" in line or "class_map" in line)
    assert "held out" in routine and "class_map changes classes" in routine
    assert "are masked" in lines[lines.index(routine) + 1] and "are masked" not in routine
