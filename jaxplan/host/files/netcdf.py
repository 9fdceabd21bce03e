"""`save` and `load`, on netCDF-4 files. xarray is imported on first use, since it is slow to."""

import io
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxplan.host.dimensions import name_dimensions
from jaxplan.host.files import checksum, structure
from jaxplan.host.files.atomic import replacing
from jaxplan.host.files.versions import check_version
from jaxplan.models.mdp import MDP
from jaxplan.models.validate import Common, model_fields

if TYPE_CHECKING:
    import xarray

VERSION = 1
_FORMAT, _VERSION, _STRUCTURE = "jaxplan_format", "jaxplan_format_version", "jaxplan_structure"
_UNNAMED = "unnamed"
_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def save(path: str | os.PathLike[str], mdp_or_result: Any) -> None:
    """Writes a netCDF-4 file. If that fails, a file already at `path` stays as it was.

    Args:
        path: where to write, usually ending in ".nc".
        mdp_or_result: an `MDP`, a result record, a sweep's `Dataset` or one `DataArray` of it,
            or dicts, lists and tuples of records and arrays.
    """
    import xarray

    target = _as_path(path)
    if isinstance(mdp_or_result, xarray.Dataset):
        dataset, marks = mdp_or_result, {_FORMAT: "dataset"}
    elif isinstance(mdp_or_result, xarray.DataArray):
        name = mdp_or_result.name
        dataset = mdp_or_result.to_dataset(name=_UNNAMED if name is None else name)
        marks = {_FORMAT: "unnamed data array" if name is None else "data array"}
    else:
        description, arrays = structure.split(mdp_or_result)
        dimensions = name_dimensions(arrays)
        dataset = xarray.Dataset({k: (dimensions[k], array) for k, (_, array) in arrays.items()})
        marks = {_FORMAT: "record", _STRUCTURE: json.dumps(description, separators=(",", ":"))}

    checksums = {
        name: {"fletcher32": True}
        for name, variable in dataset.variables.items()
        if variable.ndim and variable.size and variable.dtype.kind in "biuf"
    }
    # HDF5 does not recover from a failed write, so it writes to memory and never meets a full disk.
    image: Any = io.BytesIO()
    marked = dataset.assign_attrs(marks | {_VERSION: VERSION})
    marked.to_netcdf(image, engine="h5netcdf", encoding=checksums)
    with replacing(target) as file:
        file.write(image.getbuffer())
        file.write(checksum.trailer(image.getbuffer()))


def load(path: str | os.PathLike[str]) -> Any:
    """What `save` wrote to `path`.

    Arrays keep their precision. In a record they are JAX arrays, except that 64-bit ones come back
    as NumPy arrays while JAX's 64-bit types are not enabled.
    """
    source = _as_path(path)
    dataset = _read(source)
    kind = dataset.attrs.pop(_FORMAT, None)
    if kind is None:
        raise ValueError(f"{source} was not written by jaxplan.save; try xarray.load_dataset")
    check_version(source, dataset.attrs.pop(_VERSION, None), VERSION)
    try:
        return _contents(dataset, kind)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load {source}: {cause}") from error


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path must be a string or a Path; found {type(path).__name__}")
    return Path(path).expanduser()


def _read(path: Path) -> "xarray.Dataset":
    import xarray

    if path.is_dir():
        raise ValueError(f"{path} is a directory; to read a sweep's, call sweep with it again")
    with open(path, "rb") as file:
        if not _SIGNATURE.startswith(file.read(len(_SIGNATURE))):
            raise ValueError(f"{path} is not a netCDF-4 file, so jaxplan.save did not write it")
        try:
            checksum.verify(file)
            file.seek(0)
            return xarray.load_dataset(file, engine="h5netcdf").drop_encoding()
        except MemoryError:
            raise
        except Exception as error:  # HDF5's complaints come as many types.
            raise ValueError(f"{path} is cut off or damaged: {error}") from error


def _contents(dataset: "xarray.Dataset", kind: str) -> Any:
    if kind == "dataset":
        return dataset
    if kind in ("data array", "unnamed data array"):
        (array,) = dataset.data_vars.values()
        return array if kind == "data array" else array.rename(None)
    if kind != "record":
        raise ValueError(f"its format {kind!r} is unknown")
    arrays = {str(name): variable.values for name, variable in dataset.variables.items()}
    value = structure.join(json.loads(dataset.attrs[_STRUCTURE]), arrays)
    for leaf in jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, MDP)):
        if isinstance(leaf, MDP):
            _check_model(leaf)
    return value


def _check_model(mdp: MDP) -> None:
    """Other programs can edit the file, and the planners trust a model's arrays."""
    common: Any = dict(mdp.arrays)
    all_valid = np.all(common.pop("valid", True))
    tables = [
        common.pop(name, None) for name in ("probabilities", "next_states", "rewards", "done")
    ]
    # The constructors would refuse members that are flagged, and arrays that they do not take.
    if all_valid and common.keys() <= Common.__annotations__.keys():
        common |= {"state_names": mdp.state_names, "action_names": mdp.action_names}
        with jax.enable_x64(mdp.probabilities.dtype == np.float64):
            model_fields(tables[0], tables[1], tables[2], tables[3], common, "probabilities")
