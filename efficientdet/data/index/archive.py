"""Unpacking a dataset's .zip file into the cache. Every limit is checked before the first file is written."""

import io
import os
import re
import shutil
import stat
import struct
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from filelock import FileLock

from efficientdet.common.console import Progress
from efficientdet.data.index.array_store import MAX_UNUSED_DAYS, age_in_days, digest
from efficientdet.data.index.file_listing import is_named_as_split
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError

MAX_ENTRIES = 500_000  # files and folders
MAX_UNPACKED_BYTES = 200 * 10**9
MAX_COMPRESSION_RATIO = 100  # Images hardly compress at all.
ANY_RATIO_BYTES = 10**9  # Up to this unpacked size, the ratio is not limited.
MAX_DIRECTORY_BYTES = 128 << 20  # of the archive's list of entries, which zipfile reads into memory
MAX_PATH_PARTS = 32

_ENTRY_SIGNATURE = b"PK\x01\x02"
_ENCRYPTED_FLAG = 0x1
_UTF8_FLAG = 0x800
_UNICODE_PATH_FIELD = 0x7075
# What zipfile raises for a damaged archive. A name with a null byte or invalid UTF-8 gives a ValueError.
_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, OverflowError, ValueError)
_UNPACK_IT = "Unpack it yourself, and give the folder to --data."

Members = dict[str, zipfile.ZipInfo]  # the files to write, by their relative path with forward slashes


def unpack_zip(path: Path, cache: Path, problems: ProblemList) -> Path:
    """Return the folder with the contents of an archive. If it is missing, one process unpacks it and the others wait.

    Args:
        path: The .zip file.
        cache: The folder that holds all unpacked archives.
        problems: Skipped links, and names in an unknown encoding, are added to it.

    Raises:
        InputError: The archive is damaged, encrypted or past a limit, or the cache cannot be written.
    """
    try:
        with _ArchiveFile(path) as file, zipfile.ZipFile(file) as archive:
            file.is_listed = True
            members = _without_top_folder(_list_members(path, archive, problems))
            _check_members(path, members)
            key = digest([(name, info.CRC, info.file_size) for name, info in members.items()])
            folder = cache.absolute() / "{}-{}".format(re.sub(r"\W", "_", path.stem)[:40], key)
            if not _is_complete(folder, members):
                _unpack_once(path, archive, members, folder)
    except _DAMAGE as error:
        _refuse_damaged(path, error)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror or error}).") from error
    with suppress(OSError):  # The cache may belong to another user.
        os.utime(folder)
    return folder


class _ArchiveFile(io.FileIO):
    """Limits the list of entries before zipfile parses it. The count in the archive's header may be false."""

    is_listed = False

    def read(self, size: int | None = -1) -> bytes:
        if self.is_listed:
            return super().read(size)
        if size is not None and size > MAX_DIRECTORY_BYTES:
            raise InputError(
                f"{self.name}: its list of files is larger than the limit of {MAX_DIRECTORY_BYTES:,} bytes. "
                + _UNPACK_IT
            )
        data = super().read(size)
        _check_count(self.name, data.count(_ENTRY_SIGNATURE))
        return data


def _check_count(path: object, count: int) -> None:
    if count > MAX_ENTRIES:
        raise InputError(f"{path}: holds more than the limit of {MAX_ENTRIES:,} files and folders. {_UNPACK_IT}")


def _refuse_damaged(path: Path, cause: object) -> NoReturn:
    raise InputError(f"{path}: not a zip file, or a damaged one ({cause!s:.200}). Download or export it again.")


def _list_members(path: Path, archive: zipfile.ZipFile, problems: ProblemList) -> Members:
    """Leave out folders, links and what macOS adds. Of two entries with one name, the later is the newer."""
    members = {}
    links = []
    unknown_encoding = []
    for info in archive.infolist():
        if (name := _unicode_name(info)) is None:
            name = info.orig_filename
            unknown_encoding.append(name)
        name = name.replace("\\", "/")  # as Windows PowerShell writes them
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if any(map(_leaves_folder, parts)):
            raise InputError(f"{path}: the entry {name!r:.200} points outside the archive's folder. Export it again.")
        if len(parts) > MAX_PATH_PARTS:
            raise InputError(f"{path}: has folders deeper than the limit of {MAX_PATH_PARTS} levels. {_UNPACK_IT}")
        if not parts or name.endswith("/") or "__MACOSX" in parts or parts[-1].startswith(("._", ".DS_Store")):
            continue
        if stat.S_ISLNK(info.external_attr >> 16):
            links.append(name)
        else:
            members["/".join(parts)] = info
    problems.add("archive_link", "symbolic links in the archive are skipped", links, "Zip the files themselves.")
    problems.add(
        "archive_encoding",
        "file names in the archive are not UTF-8, so they are read as code page 437",
        unknown_encoding,
        "If images are not found, unpack it on the computer that made it.",
    )
    return members


def _leaves_folder(part: str) -> bool:
    if os.name == "nt":  # A colon names a drive, and Windows ignores dots and spaces at the end of a name.
        return ":" in part or not part.rstrip(". ")
    return part == ".."


def _unicode_name(info: zipfile.ZipInfo) -> str | None:
    """Return None for a name in a legacy code page, which an archive does not identify."""
    if info.flag_bits & _UTF8_FLAG or info.orig_filename.isascii():
        return info.orig_filename
    raw = info.orig_filename.encode("cp437")  # macOS and Linux write UTF-8 without setting the flag.
    start = 0
    while start + 4 <= len(info.extra):  # Windows tools add the UTF-8 name: a version, the old name's CRC, the name.
        kind, size = struct.unpack_from("<HH", info.extra, start)
        field = info.extra[start + 4 : start + 4 + size]
        if kind == _UNICODE_PATH_FIELD and field[5:] and field[:5] == struct.pack("<BL", 1, zlib.crc32(raw)):
            raw = field[5:]
            break
        start += 4 + size
    try:
        return raw.decode("utf-8")
    except UnicodeDecodeError:
        return None


def _without_top_folder(members: Members) -> Members:
    """A zipped folder is the same dataset as the folder. But a single `valid/` names its split, and so it stays."""
    top = next(iter(members), "").partition("/")[0]
    if is_named_as_split(top) or not all(name.startswith(f"{top}/") for name in members):
        return members
    return {name.removeprefix(f"{top}/"): info for name, info in members.items()}


def _check_members(path: Path, members: Members) -> None:
    """The declared sizes can be trusted here, because zipfile stops at an entry's declared size."""
    if not members:
        raise InputError(f"{path}: holds no files. Export it again.")
    folders: set[str] = set()
    for name, info in members.items():
        if info.flag_bits & _ENCRYPTED_FLAG:
            raise InputError(f"{path}: is encrypted. {_UNPACK_IT}")
        # zipfile does not limit the memory for the other methods, in which a few bytes can expand to gigabytes.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"{path}: is compressed with another method than deflate. {_UNPACK_IT}")
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
        _check_count(path, len(members) + len(folders))
    if both := folders & members.keys():
        _refuse_damaged(path, f"{min(both)!r} is both a file and a folder")
    packed = path.stat().st_size
    unpacked = sum(info.file_size for info in members.values())
    if unpacked > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{path}: unpacks to {unpacked:,} bytes, more than the limit of {MAX_UNPACKED_BYTES:,}. {_UNPACK_IT}"
        )
    if unpacked > max(ANY_RATIO_BYTES, MAX_COMPRESSION_RATIO * packed):
        raise InputError(
            f"{path}: unpacks to {unpacked:,} bytes, more than the limit of {MAX_COMPRESSION_RATIO} times its own "
            "size. If you trust it, unpack it yourself, and give the folder to --data."
        )
    if sum(info.compress_size for info in members.values()) > packed:
        _refuse_damaged(path, "its entries are larger than the file")
    if not all(0 <= info.header_offset < packed for info in members.values()):
        _refuse_damaged(path, "an entry lies outside the file")


def _is_complete(folder: Path, members: Members) -> bool:
    """Every file is checked, because a cleaner of old files or a power failure may have removed or emptied some."""
    try:
        return all((folder / name).stat().st_size == info.file_size for name, info in members.items())
    except OSError:
        return False


def _unpack_once(path: Path, archive: zipfile.ZipFile, members: Members, folder: Path) -> None:
    """The folder gets its name only when it is complete. What a killed process left is removed by the next one."""
    partial = folder.with_suffix(".partial")
    try:
        with FileLock(folder.with_suffix(".lock")):
            if _is_complete(folder, members):
                return
            for stale in (partial, folder):
                if stale.exists():
                    shutil.rmtree(stale)
            _remove_unused(folder.parent)
            needed = sum(info.file_size for info in members.values())
            if needed > (free := shutil.disk_usage(folder.parent).free):
                raise InputError(
                    f"{path}: unpacks to {needed:,} bytes, but {folder.parent} has only {free:,} free. "
                    "Free some space, or choose another --cache_dir."
                )
            try:
                _write_members(path, archive, members, partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except FileExistsError as error:
        raise InputError(
            f"{path}: two entries are the same file on this system, {Path(error.filename).name!r}. Rename one."
        ) from error
    except OSError as error:
        raise InputError(
            f"{path}: cannot be unpacked in {folder.parent} ({error.strerror or error}). Choose another --cache_dir, "
            "or unpack it yourself."
        ) from error


def _write_members(path: Path, archive: zipfile.ZipFile, members: Members, folder: Path) -> None:
    with Progress("Unpacking", len(members)) as progress:
        for name, info in members.items():
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(info) as packed, target.open("xb") as file:
                shutil.copyfileobj(packed, file)
                if file.tell() != info.file_size:
                    _refuse_damaged(path, f"{name!r} is shorter than its declared size")
            progress.advance()


def _remove_unused(cache: Path) -> None:
    for folder in cache.iterdir():
        with suppress(OSError):  # Another process removed it first, or it belongs to another user.
            if folder.is_dir() and age_in_days(folder) > MAX_UNUSED_DAYS:
                shutil.rmtree(folder)
