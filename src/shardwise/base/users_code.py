"""Tell the files that the user has written from those that were installed."""

import functools
import sysconfig
from pathlib import Path

import torch

_FOLDERS = (sysconfig.get_path("stdlib"), Path(torch.__file__).parent, Path(__file__).parents[1])
_OTHERS = ("<frozen", *(f"{folder}/" for folder in _FOLDERS))


@functools.lru_cache(4096)
def is_users_code(filename: str) -> bool:
    return not filename.startswith(_OTHERS) and {"site-packages", "dist-packages"}.isdisjoint(
        Path(filename).parts
    )
