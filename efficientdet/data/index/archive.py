"""Unpacking a dataset's .zip file into the cache. Every limit is checked before the first file is written."""

import io
import math
import os
import re
import shutil
import stat
import struct
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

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

_ENCRYPTED_FLAG = 0x1
_UTF8_FLAG = 0x800
# What zipfile raises for a damaged archive. A name with a null byte or invalid UTF-8 gives a ValueError.
_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, OverflowError, ValueError)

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
            members = _without_top_folder(_list_members(archive, problems))
            _check_members(members, path.stat().st_size)
            key = digest([(name, info.CRC, info.file_size) for name, info in members.items()])
            folder = cache.absolute() / "{}-{}".format(re.sub(r"\W", "_", path.stem)[:40], key)
            if not _is_complete(folder, members):
                _unpack_once(archive, members, folder)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except _DAMAGE as error:
        raise InputError(
            f"{path}: not a zip file, or a damaged one ({error!s:.200}). Download or export it again."
        ) from error
    except OSError as error:
        raise InputError(
            f"{path}: cannot be unpacked in {cache} ({error!s:.400}). Choose another --cache_dir, or unpack it "
            "yourself."
        ) from error
    with suppress(OSError):  # The cache may belong to another user.
        os.utime(folder)
    return folder


class _ArchiveFile(io.FileIO):
    """Limits the list of entries before zipfile parses it. The count in the archive's header may be false."""

    is_listed = False

    def read(self, size: int | None = -1) -> bytes:
        if self.is_listed:
            return super().read(size)
        _check_limit(size or 0, MAX_DIRECTORY_BYTES, "bytes in its list of files")
        data = super().read(size)
        _check_limit(data.count(b"PK\x01\x02"), MAX_ENTRIES, "files and folders")  # Each entry starts with this.
        return data


def _check_limit(value: int, limit: int, unit: str) -> None:
    if value > limit:
        raise InputError(f"has more than the limit of {limit:,} {unit}. Unpack it yourself, and give that to --data.")


def _list_members(archive: zipfile.ZipFile, problems: ProblemList) -> Members:
    """Leave out folders, links and what macOS adds. Of two entries with one name, the later is the newer."""
    members = {}
    links = []
    unknown_encoding = []
    for info in archive.infolist():
        try:
            name = _unicode_name(info)
        except UnicodeDecodeError:  # It is in a legacy code page, which an archive does not identify.
            name = info.orig_filename
            unknown_encoding.append(name)
        name = name.replace("\\", "/")  # as Windows PowerShell writes them
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if any(map(_leaves_folder, parts)):
            raise InputError(f"the entry {name!r:.200} points outside the archive's folder. Export it again.")
        _check_limit(len(parts), MAX_PATH_PARTS, "levels of folders")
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


def _unicode_name(info: zipfile.ZipInfo) -> str:
    if info.flag_bits & _UTF8_FLAG:
        return info.orig_filename
    raw = info.orig_filename.encode("cp437")  # macOS and Linux write UTF-8 without setting the flag.
    # Windows tools add a field: its id, its size, the version 1, the old name's CRC, and the name in UTF-8.
    before, header, after = info.extra.partition(struct.pack("<BL", 1, zlib.crc32(raw)))
    if header:
        raw = after[: int.from_bytes(before[-2:], "little") - len(header)] or raw
    return raw.decode("utf-8")


def _without_top_folder(members: Members) -> Members:
    """A zipped folder is the same dataset as the folder. But a single `valid/` names its split, and so it stays."""
    top = next(iter(members), "").partition("/")[0]
    if is_named_as_split(top) or not all(name.startswith(f"{top}/") for name in members):
        return members
    return {name.removeprefix(f"{top}/"): info for name, info in members.items()}


def _check_members(members: Members, packed_bytes: int) -> None:
    """The declared sizes can be trusted here, because zipfile stops at an entry's declared size."""
    if not members:
        raise InputError("holds no files. Export it again.")
    folders: set[str] = set()
    for name, info in members.items():
        # zipfile does not limit the memory for the other methods, in which a few bytes can expand to gigabytes.
        if info.flag_bits & _ENCRYPTED_FLAG or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError("is encrypted, or compressed with another method than deflate. Unpack it yourself.")
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
        _check_limit(len(members) + len(folders), MAX_ENTRIES, "files and folders")
    unpacked_bytes = sum(info.file_size for info in members.values())
    _check_limit(unpacked_bytes, MAX_UNPACKED_BYTES, "bytes when unpacked")
    if unpacked_bytes > ANY_RATIO_BYTES:
        _check_limit(
            math.ceil(unpacked_bytes / packed_bytes), MAX_COMPRESSION_RATIO, "times its own size when unpacked"
        )


def _is_complete(folder: Path, members: Members) -> bool:
    """Every file is checked, because a cleaner of old files or a power failure may have removed or emptied some."""
    try:
        return all((folder / name).stat().st_size == info.file_size for name, info in members.items())
    except OSError:
        return False


def _unpack_once(archive: zipfile.ZipFile, members: Members, folder: Path) -> None:
    """The folder gets its name only when it is complete. What a killed process left is removed by the next one."""
    partial = folder.with_suffix(".partial")
    with FileLock(folder.with_suffix(".lock")):
        if _is_complete(folder, members):
            return
        for other in folder.parent.iterdir():
            with suppress(OSError):  # Another process removed it first, or it belongs to another user.
                if other in (partial, folder) or (other.is_dir() and age_in_days(other) > MAX_UNUSED_DAYS):
                    shutil.rmtree(other)
        needed = sum(info.file_size for info in members.values())
        if needed > shutil.disk_usage(folder.parent).free:
            raise OSError(f"it needs {needed:,} bytes of free space")
        try:
            _write_members(archive, members, partial)
            partial.rename(folder)
        except (FileExistsError, NotADirectoryError) as error:
            name = Path(error.filename).relative_to(partial).as_posix()
            raise InputError(
                f"the entry {name!r:.200} clashes with another: a file and a folder have one name, or two names differ "
                "only in letter case. Rename one, and zip it again."
            ) from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _write_members(archive: zipfile.ZipFile, members: Members, folder: Path) -> None:
    """`ZipFile.extract` would let two names that differ only in case overwrite each other on macOS and Windows."""
    with Progress("Unpacking", len(members)) as progress:
        for name, info in members.items():
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(info) as packed, target.open("xb") as file:
                shutil.copyfileobj(packed, file)
                if file.tell() != info.file_size:
                    raise EOFError(f"{name!r} is shorter than its declared size")
            progress.advance()
