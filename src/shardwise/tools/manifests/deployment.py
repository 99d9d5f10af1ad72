"""A Deployment of `shardwise serve`, and the Service in front of it."""

from collections.abc import Sequence

from shardwise.tools.manifests.kubernetes import (
    SECONDS_TO_SAVE,
    Object,
    Pods,
    container,
    labels,
    literal,
    surroundings,
)

SECONDS_BETWEEN_PROBES = 10


def deployment(pods: Pods, replicas: int, port: int, program: Sequence[str]) -> list[Object]:
    """Each pod serves the model by itself. It may take `join_timeout` to download and load that."""
    main = container(pods, ["python3", "-P", "-m", "shardwise"], list(map(literal, program)), pods.gpus)
    main["env"].append(
        {
            "name": "SHARDWISE_API_KEY",
            "valueFrom": {"secretKeyRef": {"name": pods.secret, "key": "SHARDWISE_API_KEY"}},
        }
    )
    probe = {
        "httpGet": {"path": "/health", "port": "http"},
        "periodSeconds": SECONDS_BETWEEN_PROBES,
        "timeoutSeconds": 5,
    }
    main |= {
        "ports": [{"name": "http", "containerPort": port}],
        "startupProbe": probe | {"failureThreshold": -(-pods.join_timeout // SECONDS_BETWEEN_PROBES)},
        "readinessProbe": probe | {"failureThreshold": 2},
        "livenessProbe": probe | {"failureThreshold": 6},
    }
    pod = {
        "terminationGracePeriodSeconds": SECONDS_TO_SAVE,
        "automountServiceAccountToken": False,
        "containers": [main],
        **surroundings(pods),
    }
    own = labels(pods.name)
    specs = {
        ("apps/v1", "Deployment"): {
            "replicas": replicas,
            "selector": {"matchLabels": own},
            # A new pod may need the GPUs of an old one.
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
            "template": {"metadata": {"labels": own}, "spec": pod},
        },
        ("v1", "Service"): {"selector": own, "ports": [{"name": "http", "port": port, "targetPort": "http"}]},
    }
    return [
        {"apiVersion": version, "kind": kind, "metadata": pods.metadata(pods.name), "spec": spec}
        for (version, kind), spec in specs.items()
    ]
