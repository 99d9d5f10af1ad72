"""`shardwise export`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument

from shardwise.cli import flags
from shardwise.errors import Error


def export(
    run: Annotated[str, Argument(help="The --out of `shardwise train`.", show_default=False)],
    as_json: flags.Json = False,
) -> None:
    """Write the model of a run's latest checkpoint to its folder. It needs no devices."""
    from shardwise.finetune.folder import claimed
    from shardwise.finetune.loop import Settings, export_run, open_trainer, resumed

    if not Path(run, "run.json").is_file():
        raise Error(f"{run} holds no run; give the --out of `shardwise train`")
    with claimed(run, True) as folder:
        settings = Settings.of({}, folder.settings())
        if not (checkpoints := folder.checkpoints()):
            raise Error(f"{run} has no checkpoint yet; go on with `shardwise train --resume`")
        with open_trainer(settings, "cpu", {"inline": True}) as trainer:
            resumed(trainer, checkpoints)
            export_run(trainer, settings, folder)
    summary = {"steps": trainer.steps, "model": str(folder.path / "model")}
    print(json.dumps(summary) if as_json else f"the model of step {trainer.steps} is in {summary['model']}")
