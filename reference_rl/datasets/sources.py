"""Finds the files that --dataset names, and sends each to the reader of its format."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, zip_longest
from pathlib import Path

from .errors import explained, require, say
from .formats import array_files, ddpg_runs, json_files, minari_datasets, parquet_files, sheets, texts
from .joining import Piece, table_of
from .options import Options
from .roles import numeric_order

ARRAYS, SHEETS = r".*\.(npz|hdf5|h5)", r".*\.([ct]sv(\.gz)?|xls[xm])"  # of a file's name in lower case
DATASETS = rf"(?!~\$|namespace_metadata)({ARRAYS}|{SHEETS}|.*\.(parquet|zip|(jsonl?|ndjson)(\.gz)?))"
OTHER_DATA = r".*\.(xlsb?|ods|npy|pkl|pickle|mat|feather|arrow|hdf|dat|gz|bz2|xz|zst|tar|7z)"


def read_tables(entries: Sequence, options: Options) -> list:
    """A table for each Minari dataset and DDPG run, and one for all recordings that have the same roles."""
    tables, recordings = [], defaultdict(list)  # a recording's episodes may run on from one file into the next
    for entry in entries:
        files = files_of(entry)
        folders = {x.parent: minari_datasets for x in files if x.match("data/metadata.json")}
        runs = [x.parent for x in files if x.name == "checkpoint.pt"]
        folders |= {run: ddpg_runs for run in runs if ddpg_runs.has_replay(run)}
        tables += [module.read(folder, options) for folder, module in folders.items()]

        others = {*folders, *(run / name for run in runs for name in ("args.json", "result.json", "wandb", "videos"))}
        files = [x for x in files if not others or others.isdisjoint([x, *x.parents])]
        formats = ".csv, .tsv, .xlsx, .npz, .h5, .json, .zip, .parquet, Minari, and the replay of a run of ddpg.py"
        require(folders or any(map(is_dataset, files)), f"{entry}: no dataset here: the formats are {formats}")
        for file in files:
            if is_dataset(file):  # Parquet files that a shell listed one by one still share episodes
                name = file.parent if entry.endswith(".parquet") else entry
                recordings[file if is_like(ARRAYS, file) else name].append(file)
            elif is_like(OTHER_DATA, file):
                remedy = "save it as CSV, or name only the other files in --dataset, as by a glob"
                options.doubt(f"{file} may hold data, but is in no format that is read: {remedy}")
    return tables + joined(recordings, options)


def files_of(entry: str) -> list:
    """Of a path, a glob or a Minari id. None is hidden."""
    paths = [entry] if os.path.exists(entry) else glob.glob(entry, recursive=True) or minari_datasets.folders_of(entry)
    require(paths, f"{entry}: there is no such file or local Minari dataset")
    files = {Path(path, name) for path in paths for name in ["", *glob.glob("**", root_dir=path, recursive=True)]}
    return sorted(filter(Path.is_file, files), key=numeric_order)


def is_like(pattern: str, file: Path) -> object:
    return re.fullmatch(pattern, file.name.lower())


def is_dataset(file: Path) -> object:
    """And not Minari's or ManiSkill's description of one, or the lock of a workbook that is open."""
    is_description = file.suffix == ".json" and file.with_suffix(".h5").exists() and b'"env_info"' in file.read_bytes()
    return not is_description and is_like(DATASETS, file)


def twins_of(file: Path, files: set) -> Iterator:
    """The files that only repeat this archive; or this file itself, if convert wrote it from the others."""
    with explained(Exception, f"cannot read {file}"):
        if is_like(r".*\.(gz|zip)", file):
            for name, packed in texts.unpacked_from(file):
                for twin in files & {file.parent / name, file.with_suffix("") / name}:
                    with twin.open(encoding="utf-8-sig", errors="replace") as unpacked:
                        if all(a.strip() == b.strip() for a, b in zip_longest(packed, unpacked, fillvalue="")):
                            yield twin
        elif is_like(r".*\.npz", file) and (sources := array_files.sources_of(file)) & files:
            require(sources <= files, "it was converted from some of the other files: leave it or them out")
            yield file


def joined(recordings: dict, options: Options) -> list:
    everything = {file.resolve() for files in recordings.values() for file in files}
    twins = {twin for file in everything for twin in twins_of(file, everything)}
    if twins:
        say(f"{len(twins):,} files only repeat others, and are skipped, such as {min(twins)}")
    alike: dict = defaultdict(list)
    names, numbers = {}, count()
    for recording, (name, files) in enumerate(recordings.items()):
        root = name if os.path.isdir(name) else os.path.commonpath([x.parent for x in files])
        files, pieces = [file for file in files if file.resolve() not in twins], []
        for file, number in zip(files, numbers, strict=False):
            with explained(Exception, f"cannot read {file}"):
                pieces += [Piece(chunk, options, recording, number) for chunk in chunks_of(file, root, options)]
        if files:
            require(pieces, f"{name}: it is empty")
            kind = pieces[0].likeness()
            alike[kind] += pieces
            names[kind] = f"{name} and others" if kind in names else str(name if len(files) > 1 else file)
    return [table_of(alike[kind], names[kind], options) for kind in alike]


def chunks_of(file: Path, root: str, options: Options) -> Iterator:
    if is_like(r".*\.parquet", file):
        return parquet_files.chunks(file, root)
    module = array_files if is_like(ARRAYS, file) else sheets if is_like(SHEETS, file) else json_files
    return module.chunks(file, options)
