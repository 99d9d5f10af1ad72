"""`shardwise manifest`."""

import json
import posixpath
from typing import Annotated, Any

from typer import Argument, Context, Option

from shardwise.base.errors import Error
from shardwise.tools.cli import flags

ON_HOSTS = ("train", "generate", "serve", "check", "verify", "plan", "profile")
_EXAMPLE = "-- train MODEL --data chats.jsonl --out run"


def manifest(
    context: Context,
    program: Annotated[
        list[str], Argument(help=f"A command or a script, after two hyphens: {_EXAMPLE}", show_default=False)
    ],
    image: Annotated[str, Option(help="The image, as the Dockerfile builds it.", show_default=False)],
    hosts: Annotated[
        int | None,
        Option("--hosts", "--nnodes", min=1, max=4096, help="How many pods. By default 2, or 1 to serve."),
    ] = None,
    gpus: Annotated[int, Option(min=0, max=128, help="GPUs in each pod.")] = 0,
    ranks: Annotated[
        int | None, Option(min=1, max=256, help="Ranks in each pod. By default one for each GPU, or one.")
    ] = None,
    cpus: Annotated[int | None, Option(min=1, help="Cores for each pod.")] = None,
    ram: Annotated[str | None, Option(help="Host memory for each pod, such as 64GiB.")] = None,
    rdma: Annotated[
        list[str] | None,
        Option(help="RESOURCE[=COUNT]: each pod's RDMA devices, such as rdma/hca=1. Repeat for more."),
    ] = None,
    volume: Annotated[
        str | None, Option(help="A ReadWriteMany volume claim. It becomes the working folder.")
    ] = None,
    mount: Annotated[str, Option(help="Where the volume appears.")] = "/data",
    secret: Annotated[str | None, Option(help="A Secret of environment variables, such as HF_TOKEN.")] = None,
    min_hosts: Annotated[
        int | None, Option(min=1, help="Go on with this few. By default wait for all.")
    ] = None,
    restarts: Annotated[int, Option(min=0, max=10**4, help="How many failures to outlast.")] = 3,
    join_timeout: Annotated[
        int, Option(min=1, max=10**6, help="Seconds for which a pod waits until the others have nodes.")
    ] = 3600,
    name: Annotated[str, Option(help="The name of the objects.")] = "shardwise",
    namespace: Annotated[str | None, Option(help="By default that of kubectl.")] = None,
    argo: Annotated[bool, Option("--argo", help="An Argo Workflow of plan, train and export.")] = False,
    service_account: Annotated[
        str | None, Option(help="The account with which Argo creates the Jobs.")
    ] = None,
    out: Annotated[str | None, Option(help="The file to write. By default standard output.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Write a Kubernetes Job, or an Argo Workflow, that runs a command on several hosts. For `serve`, a Deployment."""
    from shardwise.base.files import write_whole
    from shardwise.tools.manifests.kubernetes import Pods, as_yaml, objects

    program = program[program[0] == "shardwise" and len(program) > 1 :]
    hosts = hosts or (1 if program[0] == "serve" else 2)
    sizes = hosts, min_hosts or hosts, gpus, ranks or max(1, gpus), restarts, join_timeout
    pods = Pods(name, image, *sizes, mount, cpus, ram, volume, secret, namespace, service_account, rdma or ())
    if rdma and not gpus:
        raise Error("only NCCL uses RDMA, and CPU workers talk over TCP; give --gpus, or leave out --rdma")
    given = _parsed(context, program)
    if program[0] == "train":
        folder = posixpath.normpath(posixpath.join(mount, given["out"] or ""))
        if not volume or not folder.startswith(f"{mount}/"):
            raise Error(f"the run would be lost with its pods; give a --volume, and an --out inside {mount}")
        # A pod that replaces another must go on from its checkpoint.
        program = ["train", *["--resume"] * (not given["resume"]), *program[1:]]
    elif argo:
        raise Error(f"a workflow plans, trains and exports; give it `{_EXAMPLE}`, or leave out --argo")
    if service_account and not argo:
        raise Error("a Job needs no --service-account; leave it out, or add --argo")
    if argo:
        from shardwise.tools.manifests.argo import workflow

        made = [workflow(pods, program, given)]
    elif program[0] == "serve":
        from shardwise.tools.manifests.deployment import deployment

        if not secret or any(word.partition("=")[0] in ("--api-key", "--host") for word in program):
            raise Error("give a --secret that has SHARDWISE_API_KEY, and neither --api-key nor --host")
        if rdma or ranks or min_hosts or not given["port"]:
            raise Error(
                "each pod serves alone, on a fixed port; leave out --rdma, --ranks, --min-hosts and --port 0"
            )
        made = deployment(pods, hosts, given["port"], ["serve", "--host", "0.0.0.0", *program[1:]])
    else:
        made = objects(pods, name, program)
    whole = made[0] if argo else {"apiVersion": "v1", "kind": "List", "items": made}
    text = json.dumps(whole, indent=1) + "\n" if as_json else as_yaml(made)
    if out is None:
        print(text, end="")
    else:
        write_whole(out, text, "manifest")


def _parsed(context: Context, program: list[str]) -> dict[str, Any]:
    """A command's parameters. A mistake in them shows now, and not in a pod."""
    flags.check_text(program, "an argument")
    if program[0].endswith(".py"):
        return {}
    if program[0] not in ON_HOSTS:
        raise Error(
            f"{program[0]!r} is no .py script, and none of {', '.join(ON_HOSTS)}; write it like `{_EXAMPLE}`"
        )
    root: Any = context.find_root()
    given = root.command.get_command(root, program[0]).make_context(program[0], program[1:], root).params
    if given.get("inline"):
        raise Error("with --inline each pod would work alone; leave it out")
    return given
