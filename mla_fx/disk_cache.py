"""What was found out on this machine, kept for later processes: one JSON file a question."""

import contextlib
import hashlib
import json
import os
import pathlib
import tempfile
import warnings
from typing import Any

import torch

from mla_fx.errors import MlaFxWarning
from mla_fx.torch_internals import source_hash


def key_of(question: Any, device: torch.device) -> str:
    """The question's `repr` must be the same in every process."""
    import triton

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return repr((question, name, str(torch.__version__), triton.__version__, source_hash()))


def _path(key: str) -> pathlib.Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("MLA_FX_CACHE_DIR") or os.path.join(caches, "mla_fx")
    return pathlib.Path(folder, f"{hashlib.sha256(key.encode()).hexdigest()}.json")


def recall(key: str) -> dict[str, Any]:
    """Empty if the file is absent or damaged, so that the question is asked again."""
    try:
        record = json.loads(_path(key).read_text())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) and record.get("key") == key else {}


def remember(key: str, **answer: Any) -> None:
    """A reader sees the old file or the new one, never a part."""
    path, draft = _path(key), None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, suffix=".tmp", delete=False) as file:
            draft = file.name
            json.dump({"key": key, **answer}, file)
        os.replace(draft, path)
    except OSError as error:
        if draft is not None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
        warnings.warn(
            f"mla_fx cannot save what it measured ({error}), so the next process will measure it "
            "again; set MLA_FX_CACHE_DIR to a folder that can be written",
            MlaFxWarning,
            stacklevel=1,
        )
