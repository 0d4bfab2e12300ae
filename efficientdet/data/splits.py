"""Which of a dataset's annotation sets is trained on, validated on and tested on."""

from collections.abc import Mapping, Sequence

from efficientdet.data.records import Source
from efficientdet.data.tree import Tree, folded, stem_of
from efficientdet.errors import InputError

_ROLE_WORDS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def choose_source(
    tree: Tree, sources: Sequence[Source], split: str, named: Mapping[str, str | None], *, required: bool
) -> Source | None:
    """The source of train, val or test, or of a split by its own name. `named` holds the `*_set` settings."""
    wanted = named.get(split, split)
    if wanted is not None:
        fitting = _called(sources, wanted)
    else:
        taken = [source for name in named.values() if name is not None for source in _called(sources, name)]
        free = [source for source in sources if source not in taken]
        fitting = [source for source in free if source.role == split]
        fitting = [source for source in fitting if _ROLE_WORDS.get(folded(source.name)) == split] or fitting
        if split == "train":
            fitting = fitting or [source for source in free if source.role is None]
    if len(fitting) == 1:
        return fitting[0]
    flag = f"--{split}_set" if split in named else "--split"
    if fitting:
        raise InputError(
            f"{tree.root}: the {split} split could be {_listed(fitting, ' or ')}. Choose with {flag} NAME."
        )
    if wanted is None and not required:
        return None
    what = f"no {split} split" if wanted is None else f"no set named {wanted!r}"
    raise InputError(f"{tree.root}: there is {what}. It has {_listed(sources, ', ')}. Choose with {flag} NAME.")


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
