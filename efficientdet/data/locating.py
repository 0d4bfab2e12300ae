"""Finding the file that an annotation means, however another computer spelled its path."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from urllib.parse import unquote

from efficientdet.data.tree import Tree, folded, role_of, without_suffix

_EXACT = 1000  # more than any count of matching folders


def locate(tree: Tree, names: Sequence[str], folders: Sequence[str], role: str | None) -> list[list[str]]:
    """The files that each name could mean, from the root. One is a find, none is missing and more are ambiguous."""
    listed = set(tree.images)
    prefixes = [f"{folder}/" if folder else "" for folder in folders]
    spelled = [posixpath.normpath(name.strip().replace("\\", "/")) for name in names]
    found = [next(([prefix + name] for prefix in prefixes if prefix + name in listed), []) for name in spelled]
    if all(found):
        return found
    search = _Search(tree, role, prefixes)
    closeness = [_EXACT] * len(names)
    for place, name in enumerate(spelled):
        if not found[place]:
            closeness[place], found[place] = search.nearest(name)

    # Where two names lead to one file, it belongs to the closer: b/1.jpg is missing, not a second a/1.jpg.
    claims: dict[str, dict[str, float]] = defaultdict(dict)
    for name, files, close in zip(spelled, found, closeness, strict=True):
        if len(files) == 1:
            claims[files[0]][name] = close
    for place, (name, files) in enumerate(zip(spelled, found, strict=True)):
        rivals = claims[files[0]] if len(files) == 1 and closeness[place] < _EXACT else {}
        if any(other != name and close >= closeness[place] for other, close in rivals.items()):
            found[place] = []
    return found


def _key(name: str, with_suffix: bool) -> list[str]:
    return folded(name if with_suffix else without_suffix(name)).split("/")


class _Search:
    def __init__(self, tree: Tree, role: str | None, prefixes: list[str]) -> None:
        self._tree, self._prefixes = tree, prefixes
        self._tails: dict[tuple[int, bool], dict[str, list[str]]] = {}
        roles = {folder: role_of(folder) for folder in tree.folders}
        homes = {posixpath.dirname(image) for image in tree.images}
        self._own = {home for home in homes if role and roles.get(home) == role}
        # A split with a folder of its own never borrows another split's 0001.jpg.
        self._foreign = {home for home in homes - self._own if self._own and roles.get(home)}
        self._depth = 1 + max((image.count("/") for image in tree.images), default=0)

    def nearest(self, name: str) -> tuple[int, list[str]]:
        """The files whose paths end most like `name`, and how closely. Another extension is the last resort."""
        spellings = dict.fromkeys([name, unquote(name).replace("?d=", "/")])  # Label Studio writes URLs
        for with_suffix in (True, False):
            for spelling in spellings:
                parts = _key(spelling, with_suffix)
                for depth in range(min(len(parts), self._depth), 0, -1):
                    files = self._ending(depth, with_suffix).get("/".join(parts[-depth:]), [])
                    if not role_of("/".join(parts[-depth:-1])):
                        files = [file for file in files if posixpath.dirname(file) not in self._foreign]
                    if files:
                        return depth + self._depth * with_suffix, self._likeliest(files, spelling)
            for prefix in self._prefixes if with_suffix else ():
                unlisted = posixpath.normpath(posixpath.join(prefix, name))
                if os.path.isfile(self._tree.root / unlisted):  # noqa: PTH113  (Path.is_file raises on a long name)
                    return _EXACT, [unlisted]
        return 0, []

    def _ending(self, depth: int, with_suffix: bool) -> dict[str, list[str]]:
        if (depth, with_suffix) not in self._tails:
            tails = self._tails[depth, with_suffix] = defaultdict(list)
            for image in self._tree.images:
                tails["/".join(_key(image, with_suffix)[-depth:])].append(image)
        return self._tails[depth, with_suffix]

    def _likeliest(self, files: list[str], name: str) -> list[str]:
        if len(files) > 1:
            files = [file for file in files if posixpath.dirname(file) in self._own] or files
            within = ([file for file in files if file.startswith(prefix)] for prefix in self._prefixes)
            files = next(filter(None, within), files)
            files = [file for file in files if posixpath.basename(file) == posixpath.basename(name)] or files
        return files
