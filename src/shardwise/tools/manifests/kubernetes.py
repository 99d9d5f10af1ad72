"""An Indexed Job with a pod for each host, its headless Service, and a policy that keeps other pods out."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from shardwise.base.errors import Error
from shardwise.cluster.units import parse_size
from shardwise.tools.manifests.pod import PORT

Object = dict[str, Any]
USER, SECONDS_TO_SAVE = 1000, 300
# RDMA locks more memory than a container may, unless it has IPC_LOCK. Kubernetes gives capabilities to root alone, so
# such a pod starts as root, and `setpriv` becomes the usual user while it keeps that one.
KEEPING_IPC_LOCK = ["setpriv", f"--reuid={USER}", "--inh-caps=+ipc_lock", "--ambient-caps=+ipc_lock", "--"]
_LABEL, _DOTTED = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?"
_RDMA = re.compile(
    rf"(?P<resource>{_DOTTED}/[A-Za-z0-9]([-\w.]{{0,61}}[A-Za-z0-9])?)(=(?P<count>[1-9]\d{{0,3}}))?", re.ASCII
)
_FORMS = {
    "name": (
        r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?",
        "up to 40 lower-case letters, digits and hyphens, a letter first",
    ),
    "namespace": (_LABEL, "lower-case letters, digits and hyphens"),
    "image": (r"[A-Za-z0-9][-\w.:/@]*", "an image's name, such as shardwise:0.1"),
    "mount": (r"(/[-\w][-\w.]*)+", "an absolute path of letters, digits, dots and hyphens"),
    **dict.fromkeys(
        ("volume", "secret", "service_account"), (_DOTTED, "lower-case letters, digits, dots and hyphens")
    ),
}
_WORD = re.compile(r"[A-Za-z][-\w./]+", re.ASCII)


@dataclass(frozen=True)
class Pods:
    """Each field is the flag of that name."""

    name: str
    image: str
    hosts: int
    min_hosts: int
    gpus: int
    ranks: int
    restarts: int
    join_timeout: int
    mount: str
    cpus: int | None = None
    ram: str | None = None
    volume: str | None = None
    secret: str | None = None
    namespace: str | None = None
    service_account: str | None = None
    rdma: Sequence[str] = ()

    def __post_init__(self) -> None:
        for field, (pattern, wanted) in _FORMS.items():
            if (text := getattr(self, field)) is not None and not re.fullmatch(pattern, text, re.ASCII):
                raise Error(f"--{field.replace('_', '-')} {text!r} is invalid; use {wanted}")
        if self.min_hosts > self.hosts:
            raise Error(f"--min-hosts {self.min_hosts} is more than --hosts {self.hosts}; lower it")

    @property
    def most_failures(self) -> int:
        """One lost pod can take all the others with it."""
        return self.restarts * self.hosts

    @property
    def rdma_limits(self) -> dict[str, str]:
        limits = {}
        for text in self.rdma:
            if not (match := _RDMA.fullmatch(text)) or match["resource"] == "nvidia.com/gpu":
                raise Error(
                    f"--rdma {text!r} is invalid; name a node's RDMA resource, like rdma/hca or rdma/ib=8"
                )
            limits[match["resource"]] = match["count"] or "1"
        return limits

    def metadata(self, name: str) -> Object:
        return {"name": name, "labels": labels(name)} | (
            {"namespace": self.namespace} if self.namespace else {}
        )


def labels(name: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": "shardwise", "app.kubernetes.io/instance": name}


def literal(argument: str) -> str:
    """Escape an argument, since Kubernetes would expand `$(NAME)` and `$$`, and Argo `{{name}}`. We separate double
    braces with a variable that is empty."""
    return re.sub(r"\{(?=\{)", "{$(NOTHING)", re.sub(r"\$(?=[$(])", "$$", argument))


def _past_torchrun(argument: str) -> str:
    return re.sub(r"\$(?=\$|\{?local_rank)", "$$", argument)


def container(pods: Pods, command: Sequence[str], arguments: Sequence[str], gpus: int) -> Object:
    sizes = {"cpu": pods.cpus, "memory": pods.ram and parse_size(pods.ram), "nvidia.com/gpu": gpus}
    variables = {"NOTHING": "", "PYTHONUNBUFFERED": "1"} | (
        {"HF_HOME": f"{pods.mount}/.huggingface"} if pods.volume else {}
    )
    spec: Object = {
        "name": "main",
        "image": pods.image,
        "command": list(command),
        "args": list(arguments),
        "env": [{"name": name, "value": text} for name, text in variables.items()],
        "resources": {"limits": {name: str(size) for name, size in sizes.items() if size}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    if pods.volume:
        spec["workingDir"] = pods.mount
        spec["volumeMounts"].append({"name": "work", "mountPath": pods.mount})
    return spec | ({"envFrom": [{"secretRef": {"name": pods.secret}}]} if pods.secret else {})


def surroundings(pods: Pods) -> Object:
    """What a pod and a workflow's step have in common. NCCL needs more shared memory than a container gets."""
    claims = [{"name": "work", "persistentVolumeClaim": {"claimName": pods.volume}}] * bool(pods.volume)
    security = {
        "runAsNonRoot": True,
        "runAsUser": USER,
        "fsGroup": USER,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    return {
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}, *claims],
        "securityContext": security,
    }


def objects(pods: Pods, name: str, program: Sequence[str]) -> list[Object]:
    """`program` is a script with its arguments, or the arguments of `shardwise`."""
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": labels(name)}
    peers = {"podSelector": {"matchLabels": labels(name)}}
    policy = {**peers, "policyTypes": ["Ingress"], "ingress": [{"from": [peers]}]}
    specs = {
        ("networking.k8s.io/v1", "NetworkPolicy"): policy,
        ("v1", "Service"): {**service, "ports": [{"name": "rendezvous", "port": PORT}]},
        ("batch/v1", "Job"): _job(pods, name, program),
    }
    return [
        {"apiVersion": version, "kind": kind, "metadata": pods.metadata(name), "spec": spec}
        for (version, kind), spec in specs.items()
    ]


def _job(pods: Pods, name: str, program: Sequence[str]) -> Object:
    nodes = pods.hosts if pods.min_hosts == pods.hosts else f"{pods.min_hosts}:{pods.hosts}"
    arguments = [
        f"--nnodes={nodes}",
        f"--nproc-per-node={pods.ranks}",
        f"--max-restarts={pods.restarts}",
        "--rdzv-backend=c10d",
        f"--rdzv-id={name}",
        "--local-addr=$(POD_IP)",
        *(["--"] if program[0].endswith(".py") else ["--module", "--", "shardwise"]),
        *(literal(_past_torchrun(argument)) for argument in program),
    ]
    start = ["python3", "-P", "-m", "shardwise.tools.manifests.pod"]
    start += [str(pods.gpus), str(pods.join_timeout), f"{name}-0.{name}"]
    main = container(pods, start, arguments, pods.gpus)
    if pods.rdma:
        _add_rdma(main, pods)
    main["env"] += [
        {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        # Otherwise, when another host becomes rank 0 at a restart, the rest keep the address of the earlier one.
        {"name": "TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "value": "1"},
        {"name": "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "value": str(SECONDS_TO_SAVE)},
    ]
    pod = {
        "subdomain": name,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": SECONDS_TO_SAVE,
        "automountServiceAccountToken": False,
        "containers": [main],
        **surroundings(pods),
    }
    return {
        "completionMode": "Indexed",
        "completions": pods.hosts,
        "parallelism": pods.hosts,
        "backoffLimit": pods.most_failures,
        # Otherwise a pod's replacement would start while it still saves, and two would have one index and name.
        "podReplacementPolicy": "Failed",
        "template": {"metadata": {"labels": labels(name)}, "spec": pod},
    }


def _add_rdma(main: Object, pods: Pods) -> None:
    main["resources"]["limits"] |= pods.rdma_limits
    main["command"][:0] = KEEPING_IPC_LOCK
    main["securityContext"] |= {"runAsNonRoot": False, "runAsUser": 0, "runAsGroup": USER}
    main["securityContext"]["capabilities"]["add"] = ["IPC_LOCK", "SETUID"]
    main["env"].append({"name": "HOME", "value": "/tmp"})  # for the caches; it would be root's


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> Any:
        """Kubernetes reads more as numbers and flags than PyYAML does, such as `1e-4` and `y`."""
        style = "|" if data.startswith("apiVersion: ") else None if _WORD.fullmatch(data) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(objects: Iterable[Any]) -> str:
    """YAML in which every text stays a text."""
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=2**30)
