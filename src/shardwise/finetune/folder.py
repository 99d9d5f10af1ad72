"""A run's folder: its settings, its metrics and its checkpoints."""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardwise.errors import Error, describe
from shardwise.ranks.launch import agent
from shardwise.ranks.team import ALONE, Team

FORMAT = "shardwise-run"
VERSION = 2  # 1 has no `numerics` and no `digits`
_OWN_NAMES = re.compile(r"run\.json|metrics\.jsonl|model|adapter|\.?step-\d.*")
_AGENTS = ".agents"  # names the launchers of the latest start, whose restarts resume without being asked to
_BEFORE_SETTINGS = (_AGENTS, f".{_AGENTS}.draft", ".run.json.draft")  # what a kill may leave of a start


class RunFolder:
    """Under `torchrun` only rank 0 changes it, and the others learn from that one what it holds."""

    def __init__(self, path: Path, team: Team = ALONE) -> None:
        self.team, self.agents, self.is_restart = team, list[str](), False
        self.path, self.metrics, self._settings = path, path / "metrics.jsonl", path / "run.json"

    def settings(self) -> dict[str, Any] | None:
        return self.team.first("reads the settings", self._stored)

    def _stored(self) -> dict[str, Any] | None:
        if not self._settings.exists():
            return None
        try:
            stored = json.loads(self._settings.read_bytes())
            if stored["format"] != FORMAT or stored["version"] not in (1, VERSION):
                raise Error(f"{self._settings} is not a run of version 1 or {VERSION}; upgrade Shardwise")
            return dict(stored["settings"])
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise Error(f"{self._settings} is damaged ({describe(error)}); restore it") from error

    def begin(self, settings: Mapping[str, Any], steps: int) -> None:
        """Drop the metrics after step `steps`, which are about to be made again."""
        if not self.team.is_first:
            return
        if self.agents:
            _replace(self.path / _AGENTS, "\n".join(self.agents))
        _replace(
            self._settings,
            json.dumps({"format": FORMAT, "version": VERSION, "settings": settings}, indent=1) + "\n",
        )
        lines = (
            self.metrics.read_text(errors="replace").splitlines(keepends=True)
            if self.metrics.exists()
            else []
        )
        numbered = ((re.match(r'{"step": (\d+),.*}\n', line), line) for line in lines)
        _replace(self.metrics, "".join(line for match, line in numbered if match and int(match[1]) <= steps))

    def note(self, row: Mapping[str, Any]) -> None:
        if self.team.is_first:
            with self.metrics.open("a") as file:
                file.write(json.dumps(row) + "\n")

    def checkpoint(self, steps: int) -> Path:
        return self.path / f"step-{steps}"

    def owns(self, path: str) -> bool:
        """Whether the run writes or removes that path."""
        found, own = Path(path).resolve(), self.path.resolve()
        is_inside = found != own and found.is_relative_to(own)
        return is_inside and bool(_OWN_NAMES.fullmatch(found.relative_to(own).parts[0]))

    def checkpoints(self) -> list[Path]:
        """The oldest first."""
        return list(map(self.checkpoint, self.team.first("looks for checkpoints", self._saved_steps)))

    def _saved_steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-([1-9]\d*)", each.name) for each in self.path.iterdir())
        return sorted(int(match[1]) for match in matches if match)

    def prune(self, keep: int) -> None:
        """Also removes the drafts that a kill left."""
        if not self.team.is_first:
            return
        for old in map(self.checkpoint, self._saved_steps()[:-keep]):
            old.rename(old.with_name(f".{old.name}.old"))  # half a checkpoint must not keep its name
        for old in self.path.glob(".step-*"):
            shutil.rmtree(old, ignore_errors=True)


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text)
    draft.replace(path)


def _remove_if_empty(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.rmdir()


@contextlib.contextmanager
def claimed(name: str, resume: bool, team: Team = ALONE) -> Iterator[RunFolder]:
    """The folder, for these ranks alone."""
    folder = RunFolder(Path(name), team)
    folder.agents = sorted(set(filter(None, team.gather("names its launcher", agent()))))
    with contextlib.ExitStack() as stack:
        folder.is_restart = team.first(
            "claims the folder", lambda: stack.enter_context(_locked(folder, name, resume))
        )
        yield folder


@contextlib.contextmanager
def _locked(folder: RunFolder, name: str, resume: bool) -> Iterator[bool]:
    """Gives whether `torchrun` has restarted the folder's run. A folder that stays empty is removed again."""
    path = folder.path
    try:
        with contextlib.ExitStack() as stack:
            is_new = not path.exists()
            path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Error(
                    f"another run is writing to {name}; wait for it, or choose another --out"
                ) from None
            if is_new:
                stack.callback(_remove_if_empty, path)
            earlier = (path / _AGENTS).read_text(errors="replace") if (path / _AGENTS).exists() else ""
            is_restart = not set(folder.agents).isdisjoint(earlier.splitlines())
            has_run = folder._stored() is not None
            if has_run and not (resume or is_restart):
                raise Error(
                    f"{name} already holds a run; pass --resume to go on with it, or choose another --out"
                )
            if not has_run and any(each.name not in _BEFORE_SETTINGS for each in path.iterdir()):
                raise Error(f"{name} is not empty and holds no run; choose another --out")
            yield is_restart
    except OSError as error:
        raise Error(
            f"cannot use the folder {name} ({describe(error)}); free some space, or choose another --out"
        ) from error
