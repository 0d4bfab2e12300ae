"""Putting a trained detector's weights in a network that may have other classes or anchors."""

from collections.abc import Sequence
from pathlib import Path

from efficientdet.console import listed
from efficientdet.model.network import EfficientDet
from efficientdet.weights.layout import BOX_OUTPUT, CLASS_OUTPUT, Weights, require_fit


def transfer(path: Path, weights: Weights, slots: Sequence[str], network: EfficientDet) -> str:
    """`slots` names the classes of `weights`. Returns what was loaded and what is new, in words.

    Anchors of other shapes keep the output layers: boxes are predicted relative to their anchors.
    """
    spec, fresh = network.spec, network.state_dict()
    per_cell, trained_per_cell = spec.anchors.per_cell, len(weights[f"{BOX_OUTPUT}.bias"]) // 4
    kept = _matching_slots(spec.classes, slots) if per_cell == trained_per_cell else {}
    merged = dict(weights)
    for tensor in ("weight", "bias"):
        if per_cell != trained_per_cell:
            merged[f"{BOX_OUTPUT}.{tensor}"] = fresh[f"{BOX_OUTPUT}.{tensor}"]
        name = f"{CLASS_OUTPUT}.{tensor}"
        rows = fresh[name].unflatten(0, (per_cell, -1)).clone()
        if kept:
            rows[:, list(kept)] = weights[name].unflatten(0, (per_cell, -1))[:, list(kept.values())].to(rows)
        merged[name] = rows.flatten(0, 1)
    require_fit(path, merged, fresh, "the network of these settings", "Keep the file's own image_size.")
    network.load_state_dict(merged)

    if per_cell != trained_per_cell:
        return (
            "Loaded: the backbone, the BiFPN and the heads' inner layers. "
            f"New: both output layers, for {per_cell} anchors a cell where the file has {trained_per_cell}."
        )
    known = [name for label, name in enumerate(spec.classes) if label in kept]
    new = [name for label, name in enumerate(spec.classes) if label not in kept and name]
    if not new:
        return "Loaded: the whole network. New: nothing."
    loaded = f"the class head, with its outputs for {listed(known)}" if known else "the class head's inner layers"
    return f"Loaded: the backbone, the BiFPN, the box head and {loaded}. New: the outputs for {listed(new)}."


def _matching_slots(classes: Sequence[str], slots: Sequence[str]) -> dict[int, int]:
    """The trained slot of each label that has one: of the same name, else of that name in another letter case."""
    named = [(name, slot) for slot, name in enumerate(slots) if name]
    exact, any_case = dict(named), {name.casefold(): slot for name, slot in named}
    found = {label: exact.get(name, any_case.get(name.casefold())) for label, name in enumerate(classes)}
    return {label: slot for label, slot in found.items() if slot is not None}
