"""The package as users install it, outside the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT
from tests.training.runs import words


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_a_built_wheel_has_one_top_level_package_and_trains(few_shapes, tmp_path, monkeypatch):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "logs", "datasets", "build", "*.egg-info")
    )
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"efficientdet"}
    sources = (file for file in (source / "efficientdet").rglob("*.*") if "__pycache__" not in file.parts)
    assert {file.relative_to(source).as_posix() for file in sources} <= names

    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.chdir(tmp_path)
    assert str(site) in run(sys.executable, "-c", "import efficientdet; print(efficientdet.__file__)")
    assert "Best mAP" in run(site / "bin" / "efficientdet", "train", "-p", "shapes", *words(few_shapes, num_epochs=1))
