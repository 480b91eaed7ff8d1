"""Finds the files that --dataset names, and sends each to the reader of its format."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, zip_longest
from pathlib import Path

from .errors import explained, require, say
from .formats import array_files, ddpg_runs, json_files, minari_datasets, parquet_files, sheets, texts
from .joining import Piece, table_of
from .options import Options
from .roles import numeric_order

ARRAYS, SHEETS = (".npz", ".hdf5", ".h5"), (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".xlsx", ".xlsm")
SUFFIXES = (
    *ARRAYS,
    *SHEETS,
    *[".parquet", ".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz", ".ndjson.gz", ".zip"],
)
OTHER_DATA = ".xls .xlsb .ods .npy .pkl .pickle .mat .feather .arrow .hdf .dat .gz .bz2 .xz .zst .tar .7z"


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
        problem = f"no dataset here: the formats are {', '.join(SUFFIXES)}, Minari, and the replay of a run of ddpg.py"
        require(folders or any(map(is_dataset, files)), f"{entry}: {problem}")
        for file in files:
            if is_dataset(file):  # Parquet files that a shell listed one by one still share episodes
                name = file if file.suffix.lower() in ARRAYS else file.parent if entry.endswith(".parquet") else entry
                recordings[name].append(file)
            elif file.suffix.lower() in OTHER_DATA.split():
                options.doubt(
                    f"{file} may hold data, but is in no format that is read: save it as CSV, or name only the other files in --dataset, as by a glob"
                )
    return tables + joined(recordings, options)


def files_of(entry: str) -> list:
    """Of a path, a glob or a Minari id. None is hidden."""
    paths = [entry] if os.path.exists(entry) else glob.glob(entry, recursive=True) or minari_datasets.folders_of(entry)
    require(paths, f"{entry}: there is no such file or local Minari dataset")
    files = {Path(path, name) for path in paths for name in ["", *glob.glob("**", root_dir=path, recursive=True)]}
    return sorted(filter(Path.is_file, files), key=numeric_order)


def is_dataset(file: Path) -> bool:
    """And not Minari's or ManiSkill's description of one, or the lock of a workbook that is open."""
    is_description = file.suffix == ".json" and file.with_suffix(".h5").exists() and b'"env_info"' in file.read_bytes()
    is_other = is_description or file.name.startswith(("~$", "namespace_metadata.json"))
    return file.name.lower().endswith(SUFFIXES) and not is_other


def twins_of(file: Path, files: set) -> Iterator:
    """What an archive's data is also there as, unpacked; or the file itself, if convert wrote it from the others."""
    with explained(Exception, f"cannot read {file}"):
        if file.suffix.lower() in (".gz", ".zip"):
            for name, packed in texts.unpacked_from(file, "utf-8"):
                for twin in files & {file.parent / name, file.with_suffix("") / name}:
                    with twin.open(encoding="utf-8", errors="replace") as plain:
                        yield from [twin] * all(
                            a.strip() == b.strip() for a, b in zip_longest(packed, plain, fillvalue="")
                        )
        elif file.suffix.lower() == ".npz" and (sources := array_files.sources_of(file)) & files:
            require(sources <= files, "it was converted from some of the other files: leave it or them out")
            yield file


def joined(recordings: dict, options: Options) -> list:
    everything = {file.resolve() for files in recordings.values() for file in files}
    twins = {twin for file in everything for twin in twins_of(file, everything)}
    if twins:
        say(f"{len(twins):,} files only repeat others, and are skipped, such as {min(twins)}")
    alike, numbers = defaultdict(list), count()
    for recording, (name, files) in enumerate(recordings.items()):
        root = name if os.path.isdir(name) else os.path.commonpath([x.parent for x in files])
        files, pieces = [file for file in files if file.resolve() not in twins], []
        for file, number in zip(files, numbers, strict=False):
            with explained(Exception, f"cannot read {file}"):
                pieces += [Piece(chunk, options, recording, number) for chunk in chunks_of(file, root, options)]
        if files:
            require(pieces, f"{name}: it is empty")
            alike[pieces[0].likeness()].append((name if files[1:] else file, pieces))
    return [
        table_of(f"{x[0][0]}{' and others' * (len(x) > 1)}", [y for _, own in x for y in own], options)
        for x in alike.values()
    ]


def chunks_of(file: Path, root: str, options: Options) -> Iterator:
    name = file.name.lower()
    module = array_files if name.endswith(ARRAYS) else sheets if name.endswith(SHEETS) else json_files
    return parquet_files.chunks(file, root) if name.endswith(".parquet") else module.chunks(file, options)
