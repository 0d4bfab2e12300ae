"""Which of a dataset's annotation sets is trained on, validated on and tested on."""

from collections.abc import Mapping, Sequence

from efficientdet.data.records import Source
from efficientdet.data.tree import Tree, folded, stem_of
from efficientdet.errors import InputError

_ROLE_WORDS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}

Named = Mapping[str, str | None]  # train_set, val_set and test_set, by their splits


def has_split(sources: Sequence[Source], split: str, named: Named) -> bool:
    """Whether the dataset has this split, or the user says so. A set with nothing in it does not count."""
    if fitting := _fitting(sources, split, named):
        return not all(source.is_empty() for source in fitting)
    return named.get(split) is not None


def choose_source(tree: Tree, sources: Sequence[Source], split: str, named: Named) -> Source:
    """The source of train, val or test, or of a split that goes by the dataset's own name for it."""
    fitting = _fitting(sources, split, named)
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        cause = f"the {split} split could be {_listed(fitting, ' or ')}"
    else:
        wanted = named.get(split, split)
        cause = f"there is no {split} split" if wanted is None else f"there is no set named {wanted!r}"
        cause += f". It has {_listed(sources, ', ')}"
    raise InputError(f"{tree.root}: {cause}. Choose with {f'--{split}_set' if split in named else '--split'} NAME.")


def _fitting(sources: Sequence[Source], split: str, named: Named) -> list[Source]:
    if (wanted := named.get(split, split)) is not None:
        return _called(sources, wanted)
    taken = [source for name in named.values() if name is not None for source in _called(sources, name)]
    free = [source for source in sources if source not in taken]
    return (
        [source for source in free if _ROLE_WORDS.get(folded(source.name)) == split]
        or [source for source in free if source.role == split]
        or [source for source in free if source.role is None and split == "train"]
    )


def _called(sources: Sequence[Source], name: str) -> list[Source]:
    name = name.replace("\\", "/")
    return (
        [source for source in sources if name in (source.name, source.file)]
        or [source for source in sources if folded(name) in (folded(source.name), folded(stem_of(source.file)))]
        or [source for source in sources if folded(name) == folded(source.name.rpartition("/")[2])]
        or [source for source in sources if source.role == _ROLE_WORDS.get(folded(name), "")]
    )


def _listed(sources: Sequence[Source], between: str) -> str:
    shown = between.join(f"{source.name!r} ({source.file})" for source in sources[:10])
    return shown + (f" and {len(sources) - 10} more" if len(sources) > 10 else "")
