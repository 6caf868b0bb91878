"""A file, unpacked and handed to the reader of its format."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
from pathlib import Path, PurePosixPath

from jaxgd.cli.arrays import System, read_libsvm, read_matrix_market, read_npz
from jaxgd.cli.sheets import read_excel, read_parquet, read_text
from jaxgd.cli.tables import Table, Wanted, as_table
from jaxgd.diagnosis.wording import listed

_DECOMPRESS = {".gz": gzip.decompress, ".bz2": bz2.decompress, ".xz": lzma.decompress}
_LIBSVM = re.compile(rb"(#.*\n)*[-+.\d]+([ \t]+\d+:[-+.\deE]+)+[ \t]*(#|\r?\n|$)")
_SHEETS = {".parquet": read_parquet, ".xlsx": read_excel}
_UNREAD = (".xls", ".ods", ".npy", ".mat", ".h5", ".nc", ".feather", ".json", ".rb", ".zst")


def read(path: Path, wanted: Wanted, *, is_matrix: bool = False) -> Table | System:
    """The file is opened once, so it may be a pipe."""
    ending, content = _unpacked(PurePosixPath(path.name.lower()), path.read_bytes())
    if ending in _UNREAD and not is_matrix:
        raise ValueError(f"{ending} files are not read; save it as CSV, .npz or Matrix Market")
    if ending == ".npz":
        return read_npz(content, wanted)
    if is_matrix or ending == ".mtx" or content.startswith(b"%%MatrixMarket"):
        return read_matrix_market(content)
    if _LIBSVM.match(content):
        return read_libsvm(content, wanted)
    if wanted.target is None:
        raise ValueError("a table needs --target, the column to predict")
    return as_table(_SHEETS.get(ending, read_text)(content, wanted), wanted)


def _unpacked(name: PurePosixPath, content: bytes) -> tuple[str, bytes]:
    """The ending and the content of the file inside any compression or archive."""
    if name.suffix in _DECOMPRESS:
        return _unpacked(name.with_suffix(""), _DECOMPRESS[name.suffix](content))
    if name.suffix in (".tar", ".tgz"):
        with tarfile.open(fileobj=io.BytesIO(content)) as tar:
            inner = _main_member([member.name for member in tar if member.isfile()])
            content = tar.extractfile(inner).read()  # type: ignore[union-attr]
    elif name.suffix == ".zip":
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            inner = _main_member([m.filename for m in archive.infolist() if not m.is_dir()])
            content = archive.read(inner)
    else:
        return name.suffix, content
    return PurePosixPath(inner.lower()).suffix, content


def _main_member(names: list[str]) -> str:
    """The only file that is not hidden. SuiteSparse puts others beside NAME/NAME.mtx."""
    paths = {name: PurePosixPath(name) for name in names}
    shown = [name for name, path in paths.items() if not path.name.startswith(".")]
    main = [name for name in shown if paths[name].name == f"{paths[name].parent.name}.mtx"] or shown
    if len(main) != 1:
        held = listed([*map(repr, main)]) if main else "no file"
        raise ValueError(f"the archive holds {held}; unpack it and name one file")
    return main[0]
