"""Files of text, gzipped, zipped or not."""

import gzip
import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import require, require_size
from ..roles import numeric_order


def unpacked_from(path: Path, encoding: str | None = None) -> Iterator:
    """The name and the text of each: of the file itself, or of the JSON files in a zip that are not hidden."""
    for name, file in members_of(path):
        with io.TextIOWrapper(file, encoding or "utf-8-sig", "replace") as text:
            yield name, text


def members_of(path: Path) -> Iterator:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            require_size(sum(x.file_size for x in archive.infolist()))
            for name in sorted(archive.namelist(), key=numeric_order):
                if re.search(r"(?i)(^|/)[^./][^/]*\.jsonl?$", name):
                    yield name, archive.open(name)
    else:
        yield path.stem, gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115


def require_decoded(line: str) -> None:
    require("\0" not in line[:9], 'it is not UTF-8: save it as that, or add "encoding": "utf-16" to --columns')
