"""`shardwise plan`."""

import json
from typing import Annotated, Any

from typer import Option

import shardwise
from shardwise.cli import flags


def plan(
    model: flags.Model,
    devices: flags.Devices = "auto",
    strategy: flags.Strategy = "auto",
    numerics: flags.Numerics = "fast",
    memory: flags.Memory = None,
    plan: flags.PlanFile = None,
    dtype: flags.Dtype = "auto",
    revision: flags.Revision = None,
    train: flags.Train = False,
    batch: flags.Batch = 1,
    length: flags.Length = 64,
    out: Annotated[str | None, Option(help="Save the plan here, for --plan.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Show how a forward pass or a training step would be divided. The devices need not exist."""
    from shardwise.pretrained.inputs import any_loss, random_batch, random_inputs
    from shardwise.pretrained.model import open_pretrained

    empty, _ = open_pretrained(model, dtype, revision, None)
    options: dict[str, Any] = {"strategy": strategy, "numerics": numerics, "memory": memory, "plan": plan}
    if train:
        found = shardwise.plan(
            empty.train(), random_batch(empty, batch, length), devices, train=True, loss=any_loss, **options
        )
    else:
        found = shardwise.plan(empty, random_inputs(empty, batch, length), devices, **options)
    if out is not None:
        found.save(out)
    print(json.dumps(found.to_dict()) if as_json else found)
