"""Finished runs, saved as they come: a folder of files that appear whole or not at all."""

import collections
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxgd.sweeps.dataset import Piece
from jaxgd.sweeps.identity import first_difference

CHECKPOINT_VERSION = 1


class Checkpoint:
    def __init__(
        self, folder: str | os.PathLike[str], settings: dict[str, Any], environment: dict[str, str]
    ) -> None:
        self._folder = Path(folder)
        if self._folder.is_file():
            raise ValueError(f"checkpoint must be a folder, but {self._folder} is a file")
        self._folder.mkdir(parents=True, exist_ok=True)
        self._about: dict[str, Any] = {
            "format_version": CHECKPOINT_VERSION,
            "settings": settings,
            "environment": environment,
        }
        self._files = collections.defaultdict(list)
        for path in sorted(self._folder.glob("runs-*.npz")):
            about = json.loads(_read(path, ["about"])["about"].item())
            if about["format_version"] > CHECKPOINT_VERSION:
                raise ValueError(f"checkpoint: {path} was written by a newer jaxgd; upgrade")
            if name := first_difference(settings, about["settings"]):
                raise self._refusal(name)
            self._files[about["batch"]].append((path, about))

    def _refusal(self, what: str) -> ValueError:
        return ValueError(
            f"checkpoint: {self._folder} belongs to a different sweep, with another {what}. "
            "Name a new folder, or delete this one to start again"
        )

    def resume(self, batch: int, fingerprint: dict[str, Any], rtol: float) -> Iterator[Piece]:
        """Turn to the batch that starts with this cell, and read what it has finished."""
        self._about |= {"batch": batch, **fingerprint}
        for path, about in self._files[batch]:
            if about["environment"] == self._about["environment"]:
                same = about["digest"] == fingerprint["digest"]
            else:
                old, new = about["probe"], fingerprint["probe"]
                same = len(old) == len(new) and np.allclose(old, new, rtol, 0, equal_nan=True)
            if not same:
                raise self._refusal("problem, method or metric")
            yield {name: values for name, values in _read(path).items() if name != "about"}

    def save(self, piece: Piece) -> None:
        path = self._folder / f"runs-{piece['cells'][0]}.npz"
        draft = path.with_suffix(".partial")
        with draft.open("wb") as file:
            np.savez(file, about=json.dumps(self._about), **piece)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def _read(path: Path, names: list[str] | None = None) -> Piece:
    try:
        with np.load(path) as archive:
            return {name: archive[name] for name in names or archive}
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise ValueError(
            f"checkpoint: {path} is damaged ({error}); delete that file to run its cells again"
        ) from None
