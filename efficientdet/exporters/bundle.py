"""`export --bundle`: a folder with an export and all that runs it. This module does not import torch."""

import ast
import hashlib
import inspect
import json
import textwrap
from collections import defaultdict
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from efficientdet import __version__
from efficientdet.common.console import format_table, log, printable
from efficientdet.common.files import atomic_write, make_folder, read_text, report_write_errors, write_text
from efficientdet.config.export_formats import EXPORT_FORMATS
from efficientdet.config.model_paths import BUNDLE_SCRIPT, bundled_model, export_format, open_weights
from efficientdet.errors import InputError
from efficientdet.inference.export_metadata import metadata_path
from efficientdet.runtime.spec import RuntimeSpec
from efficientdet.runtime.thresholds import PER_CLASS, resolve_thresholds
from efficientdet.weights.provenance import read_provenance

_RUNTIME = "efficientdet.runtime"
# The first line of each text file, around the checksum of the rest. It shows whether replacing the file loses anything.
_STAMP = "Written by `efficientdet export --bundle`, which replaces it only while it is unchanged: {}"
_FIRST_LINES = {BUNDLE_SCRIPT: f"# {_STAMP}", "requirements.txt": f"# {_STAMP}", "README.md": f"<!-- {_STAMP} -->"}
_INPUT_ERROR = '''class InputError(Exception):
    """An image, a model or an argument cannot be used. The message says why."""'''
_USAGE = """\
# Object detector

It needs Python 3.9 or newer, and runs on the CPU.

```sh
python3 -m venv .venv
source .venv/bin/activate  # on Windows: .venv\\Scripts\\activate
pip install -r requirements.txt
python detector.py photo.jpg
```

That prints a JSON list of the objects. Each `box` is x1, y1, x2, y2 in pixels. `--help` lists the options, which are
also the keywords of `Detector`. The `.json` file is for other programs: editing it does not change the detections.

```python
from detector import Detector

detector = Detector()
for detection in detector.predict("photo.jpg"):  # or the bytes of a file, a PIL image or an RGB array
    print(detection["label"], detection["score"], detection["box"])
```
"""


def bundle_model_path(folder: Path, format: str) -> Path:
    """Return where the bundle `folder` has its model of `format`. Raise an error if that bundle cannot be written."""
    if not EXPORT_FORMATS[format].requirements:
        choices = " or ".join(name for name, each in EXPORT_FORMATS.items() if each.requirements)
        raise InputError(f"A bundle runs without torch, so it cannot hold a .{format} file. Use --format {choices}.")
    with report_write_errors(folder, "--bundle"):
        for name in _FIRST_LINES:
            if (folder / name).exists() and not _is_unchanged(folder / name):
                raise InputError(
                    f"--bundle would replace {folder / name}, which it did not write or which has been edited. "
                    "Move that file, or choose another folder."
                )
    return folder / f"model.{format}"


def copy_export(source: Path, model: Path) -> Any:
    """Copy the export `source` to `model`, with its JSON file. Return its backend, which shows that it loads."""
    with open_weights(source) as file:
        content = file.read()
    backend = EXPORT_FORMATS[export_format(source)].load(content, source, "cpu")
    make_folder(model.parent)
    with report_write_errors(model, "--bundle"):
        with atomic_write(model) as file:
            file.write(content)
        write_text(metadata_path(model), json.dumps(backend.metadata, indent=2) + "\n")
    return backend


def write_bundle(model: Path) -> None:
    """Write detector.py, requirements.txt and README.md beside the export `model` and its JSON file."""
    requirements = ("numpy>=1.23", "pillow>=11.1", *EXPORT_FORMATS[export_format(model)].requirements)
    texts = {
        BUNDLE_SCRIPT: detector_source(model.name),
        "requirements.txt": "\n".join(requirements) + "\n",
        "README.md": _readme(model, json.loads(read_text(metadata_path(model)))),
    }
    earlier = bundled_model(model.parent)
    for name, text in texts.items():
        with report_write_errors(model.with_name(name), "--bundle"):
            write_text(model.with_name(name), _stamped(name, text))
    if earlier is not None and earlier != model and earlier.exists():  # It is kept, as it may be the only copy.
        log.warning("%s", printable(f"The bundle no longer uses {earlier}. You can delete it and its .json file."))


def detector_source(model_file: str) -> str:
    """Return runtime/detector.py and the modules that it imports as one file, for the model beside it, `model_file`."""
    imports: defaultdict[str, set[str]] = defaultdict(set)  # the names from each module, or "" for plain imports
    sections: dict[str, str] = {}

    def add(module: str) -> ast.Module:
        source = inspect.getsource(import_module(module))
        tree = ast.parse(source)
        nodes = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in nodes:
            origin = getattr(node, "module", "")
            if not origin.startswith("efficientdet"):
                imports[origin] |= set(map(ast.unparse, node.names))
            elif origin.startswith(_RUNTIME) and origin not in sections:
                add(origin)
        summary = (ast.get_docstring(tree) or "").partition("\n")[0]
        code = "\n".join(source.splitlines()[nodes[-1].end_lineno :]).strip()
        sections[module] = f"# {'-' * 118}\n# {summary}\n\n{code}"
        return tree

    docstring = ast.get_docstring(add(f"{_RUNTIME}.detector"))
    lines = [f"from __future__ import {', '.join(imports.pop('__future__'))}", ""]
    lines += [f"import {name}" for name in sorted(imports.pop(""))]
    lines += [f"from {origin} import {', '.join(sorted(names))}" for origin, names in sorted(imports.items())]
    notice = f"This is the runtime of efficientdet {__version__} (Apache-2.0). `Detector` is at the end."
    header = f'"""{docstring}\n\n{notice}\n"""\n\n' + "\n".join(lines)
    source = "\n\n\n".join([header, _INPUT_ERROR, *sections.values()]) + "\n"
    return source.replace('MODEL_FILE = "model.onnx"', f'MODEL_FILE = "{model_file}"')


def _readme(model: Path, metadata: Mapping[str, Any]) -> str:
    spec = RuntimeSpec.from_metadata(metadata, model)
    shared = resolve_thresholds(spec).shared
    width, height = spec.image_size
    facts = {
        "File": f"{model.name}, {metadata.get('precision', 'fp32')}",
        "Network": " ".join(filter(None, ["EfficientDet", metadata.get("model"), f"on {metadata['backbone']}"])),
        "Input": f"{width} x {height}" + (f", from tiles of {spec.tile} pixels" if spec.tile else ""),
        "Threshold": f"{shared:.3f}",
        **_scores(model, metadata),
    }
    rows = [[name] for name in spec.classes if name]
    if spec.class_thresholds:
        own = resolve_thresholds(spec, PER_CLASS).by_class
        rows = [[name, f"{own.get(name, shared):.3f}"] for (name,) in rows]
        rows.insert(0, ["Class", "Threshold with --threshold per_class"])
    # In an indented block, no character of a name is read as Markdown.
    summary = textwrap.indent("\n".join(printable(f"{key + ':':<11}{value}") for key, value in facts.items()), "    ")
    return f"{_USAGE}\n## The model\n\n{summary}\n\n## Its classes\n\n{textwrap.indent(format_table(rows), '    ')}\n"


def _scores(model: Path, metadata: Mapping[str, Any]) -> dict[str, str]:
    """Only an export of reduced precision is scored itself."""
    trained = read_provenance(metadata.get("provenance"), model)
    exported = read_provenance(metadata.get("export_provenance"), model)
    facts = {"Dataset": trained.dataset} if trained and trained.dataset else {}
    for provenance, subject in ((exported, "this file"), (trained, "its checkpoint")):
        if provenance and provenance.AP is not None:
            split = f"the validation split of {provenance.dataset}" if provenance.dataset else "the validation split"
            score = f"mAP50-95 {provenance.AP:.3f}, mAP50 {provenance.AP50:.3f}, of {subject} on {split}."
            return facts | {"Score": f"{score} {provenance.caveat or ''}".strip()}
    return facts | {"Score": "Not stored. `efficientdet eval` measures it."}


def _stamped(name: str, text: str) -> str:
    checksum = hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:12]
    return f"{_FIRST_LINES[name].format(checksum)}\n{text}"


def _is_unchanged(file: Path) -> bool:
    try:
        text = read_text(file).replace("\r\n", "\n")  # git may convert the line endings.
    except InputError:
        return False  # We write only readable UTF-8.
    return text == _stamped(file.name, text.partition("\n")[2])
