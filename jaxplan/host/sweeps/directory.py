"""Keeps finished chunks on disk: a JSON manifest, and a NumPy `.npz` file for each chunk."""

import contextlib
import importlib.metadata
import json
import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxplan.host.files.atomic import UNFINISHED, replacing
from jaxplan.host.files.versions import check_version
from jaxplan.host.sweeps.fingerprint import array_digest
from jaxplan.host.sweeps.grid import Box, Grid, box_shape
from jaxplan.host.sweeps.member import TracedMember
from jaxplan.models.numerics import working_dtype

VERSION = 1
_FORMAT = "jaxplan sweep"
_MANIFEST = "sweep.json"
_CHUNK = re.compile(r"chunk(_\d+-\d+)+\.npz")
# A younger unfinished file may belong to a process that is still writing it.
_ABANDONED_SECONDS = 600

# What must agree between two runs, most specific first, and how a difference is described.
_DIFFERENCES = {
    "axes": "other axes",
    "key": "another key",
    "precision": "another precision",
    "function": "another function, or with other constants in it",
}


def identify(grid: Grid, member: TracedMember, digest: str) -> dict[str, Any]:
    """All that a sweep's results depend on, in a form that JSON holds."""
    return {
        "axes": [
            {"name": name, "length": len(values), "sha256": array_digest(values)}
            for name, values in grid.coordinates.items()
        ],
        "key": None if member.key is None else array_digest(member.key),
        "precision": working_dtype().name,
        "function": digest,
    }


def difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """How two identities differ, if they do."""
    return next((how for part, how in _DIFFERENCES.items() if ours[part] != theirs.get(part)), None)


class Directory:
    """The stored chunks of one sweep. Opening it refuses those of any other."""

    def __init__(self, path: Path, grid: Grid, member: TracedMember, identity: dict) -> None:
        self._path, self._grid, self._member = path, grid, member
        self._stamp = array_digest(np.frombuffer(json.dumps(identity).encode(), np.uint8))
        if path.exists() and not path.is_dir():
            raise ValueError(f"directory {path} is a file")
        path.mkdir(parents=True, exist_ok=True)
        if (path / _MANIFEST).exists():
            self._check_manifest(identity)
        elif self._files():
            raise ValueError(f"{path} holds chunks but no {_MANIFEST}; give a new directory")
        else:
            manifest = {"format": _FORMAT, "version": VERSION, **identity, "made_with": _software()}
            with replacing(path / _MANIFEST) as file:
                file.write(json.dumps(manifest, indent=2).encode())
        for unfinished in path.glob(UNFINISHED):
            with contextlib.suppress(OSError):
                if time.time() - unfinished.stat().st_mtime > _ABANDONED_SECONDS:
                    unfinished.unlink()

    def write(self, box: Box, results: dict[str, np.ndarray]) -> None:
        """Stores the part of the whole grid's `results` that lies in `box`."""
        axes = zip(self._grid.coordinates.items(), box, strict=True)
        arrays: dict[str, Any] = {f"axis.{name}": values[side] for (name, values), side in axes}
        arrays |= {f"result.{name}": array[box] for name, array in results.items()}
        name = "chunk" + "".join(f"_{side.start}-{side.stop}" for side in box) + ".npz"
        try:
            with replacing(self._path / name) as file:
                np.savez(file, sweep=self._stamp, **arrays)
        except OSError as error:
            error.add_note(f"The finished chunks are in {self._path}. The same call goes on.")
            raise

    def read(self) -> Iterator[tuple[Box, dict[str, np.ndarray]]]:
        """Every chunk that is whole. A damaged one is removed, to be computed again."""
        for path in self._files():
            box = tuple(slice(int(a), int(b)) for a, b in re.findall(r"(\d+)-(\d+)", path.name))
            with open(path, "rb") as file:
                try:
                    with np.load(file, allow_pickle=False) as stored:
                        ours = str(stored["sweep"]) == self._stamp
                        arrays = self._contents(stored, box) if ours else None
                except MemoryError:
                    raise
                except Exception as error:  # Zip files and arrays complain with many types.
                    message = f"{path} is cut off or damaged ({error}), so it is computed again"
                    warnings.warn(message, RuntimeWarning, stacklevel=4)
                    file.close()
                    path.unlink(missing_ok=True)
                    continue
            if arrays is None:
                raise ValueError(f"{path} belongs to another sweep; remove it")
            yield box, arrays

    def _contents(self, stored: Any, box: Box) -> dict[str, np.ndarray]:
        for (name, values), side in zip(self._grid.coordinates.items(), box, strict=True):
            if stored[f"axis.{name}"].tobytes() != values[side].tobytes():
                raise ValueError(f"its name does not match its {name}")
        arrays = {name: stored[f"result.{name}"] for name in self._member.variables}
        for name, (_, like) in self._member.variables.items():
            if (arrays[name].shape, arrays[name].dtype) != (
                box_shape(box) + like.shape,
                like.dtype,
            ):
                raise ValueError(f"its {name} has the wrong shape or type")
        return arrays

    def _files(self) -> list[Path]:
        return sorted(path for path in self._path.iterdir() if _CHUNK.fullmatch(path.name))

    def _check_manifest(self, identity: dict[str, Any]) -> None:
        path = self._path / _MANIFEST
        try:
            manifest = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is cut off or damaged: {error}") from None
        if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
            raise ValueError(f"{path} was not written by jaxplan.sweep; give another directory")
        check_version(path, manifest.get("version"), VERSION)
        if how := difference(identity, manifest):
            if how == _DIFFERENCES["function"] and manifest.get("made_with") != _software():
                how += f", perhaps only because it ran on {manifest.get('made_with')}"
            raise ValueError(
                f"{self._path} holds a sweep made with {how}. Give a new directory, or delete it"
            )


def _software() -> str:
    try:
        version = importlib.metadata.version("jaxplan")
    except importlib.metadata.PackageNotFoundError:
        version = "(not installed)"
    return f"jaxplan {version}, jax {jax.__version__}, {jax.default_backend()}"
