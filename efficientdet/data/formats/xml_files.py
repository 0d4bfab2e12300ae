"""Parsing XML safely, as labeling tools write it."""

import re
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from efficientdet.common.files import read_text
from efficientdet.errors import InputError

_LEGACY_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding=["'](?!utf)([\w-]+)""", re.IGNORECASE)
_BARE_AMPERSAND = re.compile(r"(?s)(<!\[CDATA\[.*?(?:]]>|$))|&(?!#?\w+;)")


def read_xml(path: Path, max_bytes: int | None = None) -> ElementTree.Element:
    """Return the root element of `path`, with all tags in lower case and without namespaces.

    Raises:
        InputError: The file is invalid, defines entities, or is larger than `max_bytes`.
    """
    text = _read_xml_text(path, max_bytes).lstrip()
    if "<!ENTITY" in text:
        raise InputError(f"{path}: defines XML entities, which are not supported. Replace them by their values.")
    try:  # Labeling tools do not escape an & in a folder's name.
        root = ElementTree.fromstring(_BARE_AMPERSAND.sub(lambda match: match[1] or "&amp;", text))
    except (ElementTree.ParseError, UnicodeError) as error:
        raise InputError(f"{path}: not valid XML ({error}). Export it again.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def _read_xml_text(path: Path, max_bytes: int | None) -> str:
    """The XML parser cannot be given the bytes, because it rejects multi-byte encodings such as GB18030."""
    with suppress(LookupError, UnicodeError, OSError):  # The declaration is wrong, or read_text reports the error.
        is_small = max_bytes is None or path.stat().st_size <= max_bytes
        if is_small and (declared := _LEGACY_ENCODING.match(data := path.read_bytes())):
            return data.decode(declared[1].decode())
    return read_text(path, max_bytes)
