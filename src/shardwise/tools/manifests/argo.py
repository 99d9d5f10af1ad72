"""An Argo Workflow whose DAG is plan, train, export."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwise.tools.manifests.kubernetes import (
    Object,
    Pods,
    as_yaml,
    container,
    literal,
    objects,
    surroundings,
)

_PLANNED_WITH = (
    *("devices", "strategy", "digits", "memory", "plan", "revision", "transfer_dtype", "dtype", "batch"),
    *("length", "lora", "lora_dropout", "format", "subset", "split", "chat_template", "learn", "packing"),
    "offload",
)
_REPEATED = ("pin", "data", "column", "lora_targets")


def workflow(pods: Pods, train: Sequence[str], given: Mapping[str, Any]) -> Object:
    """`train` has the arguments of `shardwise`, and `given` what they mean."""
    stem = f"{pods.mount}/{pods.name}-plan"
    # Training follows the saved plan only with a fixed number of hosts, and without a plan or pins of its own.
    follows = pods.min_hosts == pods.hosts and not (given["plan"] or given["pin"])
    train = [train[0], "--no-export", *[f"--plan={stem}.json"] * follows, *train[1:]]
    export = container(pods, ["shardwise"], ["export", "--", literal(given["out"])], 0)
    tasks = [
        {"name": "plan", "template": "plan"},
        {"name": "train", "template": "train", "dependencies": ["plan"]},
        {"name": "export", "template": "export", "dependencies": ["train"]},
    ]
    templates = [
        {"name": "main", "dag": {"tasks": tasks}},
        *_on_all_hosts(pods, "plan", _planning(given, stem)),
        *_on_all_hosts(pods, "train", train),
        {"name": "export", "container": export, **surroundings(pods)},
    ]
    metadata = pods.metadata(pods.name)
    account = {"serviceAccountName": pods.service_account} if pods.service_account else {}
    return {
        "apiVersion": "argoproj.io/v1alpha1",
        "kind": "Workflow",
        "metadata": {"generateName": f"{metadata.pop('name')}-", **metadata},
        "spec": {"entrypoint": "main", **account, "templates": templates},
    }


def _planning(given: Mapping[str, Any], stem: str) -> list[str]:
    flags = {name: given[name] for name in _PLANNED_WITH} | {
        "numerics": given["numerics"] or (given["receipt"] and "exact"),
        "autocast": {True: "bfloat16", False: "none"}.get(given["autocast"]),
        "out": f"{stem}.json",
        "html": f"{stem}.html",
    }
    pairs = [*flags.items(), *((name, item) for name in _REPEATED for item in given[name] or ())]
    switches = ["--verbatim"] * bool(given["verbatim"])
    switches += ["--no-master-weights"] * (given["master_weights"] is False)
    options = (f"--{name.replace('_', '-')}={item}" for name, item in pairs if item)
    return ["plan", "--train", *options, *switches, "--", given["model"]]


def _on_all_hosts(pods: Pods, task: str, program: Sequence[str]) -> Iterator[Object]:
    """The task creates the objects one after another, and ends when every pod of the Job has."""
    specs = objects(pods, f"{{{{workflow.name}}}}-{task}", program)
    made = {f"{task}-{spec['kind'].lower()}": spec for spec in specs}
    yield {"name": task, "steps": [[{"name": name, "template": name}] for name in made]}
    ending = {
        "successCondition": f"status.succeeded == {pods.hosts}",
        "failureCondition": f"status.failed > {pods.most_failures}",
    }
    for name, spec in made.items():
        resource = {
            "action": "create",
            "setOwnerReference": True,
            **(ending if spec["kind"] == "Job" else {}),
        }
        yield {"name": name, "resource": {**resource, "manifest": as_yaml([spec])}}
