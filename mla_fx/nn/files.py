"""Reads the tensors of a checkpoint: a state dict, a safetensors file or a folder of them."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import Tensor

Source = str | os.PathLike[str] | Mapping[str, Tensor]

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def read_tensors(source: Source, prefix: str = "") -> dict[str, Tensor]:
    if isinstance(source, Mapping):
        return {key: tensor for key, tensor in source.items() if key.startswith(prefix)}
    return read_files(_files(Path(source).expanduser()), prefix)


def read_files(paths: Iterable[str | Path], prefix: str = "") -> dict[str, Tensor]:
    """The files are mapped, so a tensor takes no memory until its values are read."""
    try:
        import safetensors
    except ImportError as error:
        raise ImportError("reading a checkpoint file needs `pip install safetensors`") from error

    tensors: dict[str, Tensor] = {}
    for path in paths:
        if not os.path.isfile(path):
            raise FileNotFoundError(f"the checkpoint file {path} does not exist")
        try:
            with safetensors.safe_open(path, framework="pt") as file:
                for key in filter(lambda key: key.startswith(prefix), file.keys()):
                    if key in tensors:
                        raise ValueError(f"{key} is in {path} and in another file; name one file")
                    tensors[key] = file.get_tensor(key)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
    return tensors


def current_index(folder: Path) -> Path | None:
    """The folder's index, unless it is left over from an earlier save.

    `save_pretrained` deletes old shards, but neither an old index nor an old whole file.
    """
    index = folder / INDEX
    if not index.is_file() or [*folder.glob("[!.]*.safetensors")] == [folder / WHOLE]:
        return None
    present = [shard.is_file() for shard in _shards(index)]
    is_stale = not all(present) if (folder / WHOLE).is_file() else not any(present)
    return None if is_stale and _weight_files(folder) else index


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return _shards(path) if path.suffix == ".json" else [path]
    if index := current_index(path):
        return _shards(index)
    return _weight_files(path) or [path / WHOLE]


def _shards(index: Path) -> list[Path]:
    try:
        names = json.loads(index.read_bytes())["weight_map"].values()
        shards = sorted({index.parent / name for name in names})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{index} is not an index of shards: {error!r}") from error
    if not shards:
        raise ValueError(f"{index} names no shard")
    return shards


def _weight_files(folder: Path) -> list[Path]:
    """Other copies and adapters may lie beside the weights, and macOS adds hidden `._` files."""
    for pattern in WHOLE, "model-*-of-*.safetensors", "[!.]*.safetensors":
        if files := sorted(folder.glob(pattern)):
            extras = "consolidated", "adapter_model"
            return [file for file in files if not file.name.startswith(extras)] or files
    return []
