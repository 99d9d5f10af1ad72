"""`shardwise manifest`: the published schemas, arguments that stay data, and the containers' own command lines."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import kubernetes_validate
import pytest
import torch
import transformers as tf
import yaml

from namespaces import Network
from shardwise.tools.manifests import pod
from tests.cluster.test_schedulers import show_gpus
from tests.tools.test_train_command import LINES, losses

HOSTILE = [
    "a b'c\"; touch gone #",
    "$(POD_IP) $$ $HOME `id`",
    "${local_rank} $local_rank",
    "{{workflow.name}} {{{",
]
HOSTILE += ["x\n---\nkind: Pod", "1e-4", "y", "--n", "--", "é😀", ""]
POD = ["manifest", "--image", "shardwise:0.1", "--volume", "work"]
TRAIN = ["--", "train", "a/model", "--data", "chats.jsonl", "--out", "run"]


def expanded(container, **variables):
    """The command line, as Kubernetes makes it."""
    variables |= {each["name"]: each["value"] for each in container["env"] if "value" in each}

    def value(match):
        return variables.get(match[1], match[0]) if match[1] else "$"

    line = [re.sub(r"\$\$|\$\(([^)]*)\)", value, each) for each in container["command"] + container["args"]]
    return line, variables


def main_of(job):
    return job["spec"]["template"]["spec"]["containers"][0]


def validated(objects):
    for each in objects:
        kubernetes_validate.validate(each, "1.33", strict=True)
    return {each["kind"]: each for each in objects}


def test_a_job_with_its_service_and_policy(run):
    flags = [
        "--hosts",
        "4",
        "--min-hosts",
        "2",
        "--gpus",
        "8",
        "--ram",
        "1GiB",
        "--cpus",
        "6",
        "--secret",
        "hub",
    ]
    status, printed, _ = run(*POD, *flags, "--namespace", "lab", "--name", "tune", *TRAIN)
    made = validated(list(yaml.safe_load_all(printed)))
    job, labels = made["Job"]["spec"], made["Job"]["spec"]["template"]["metadata"]["labels"]
    assert (status, job["completionMode"], job["completions"], job["parallelism"]) == (0, "Indexed", 4, 4)
    assert made["Service"]["spec"]["clusterIP"] == "None" and made["Service"]["spec"]["selector"] == labels
    assert job["template"]["spec"]["subdomain"] == made["Service"]["metadata"]["name"] == "tune"
    policy = made["NetworkPolicy"]["spec"]
    assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}]
    assert policy["podSelector"] == {"matchLabels": labels}
    assert {"--nnodes=2:4", "--nproc-per-node=8", "--resume"} <= set(main_of(made["Job"])["args"])
    assert main_of(made["Job"])["resources"]["limits"] == {
        "cpu": "6",
        "memory": str(2**30),
        "nvidia.com/gpu": "8",
    }
    assert job["podReplacementPolicy"] == "Failed"
    assert json.loads(run(*POD, "--json", *TRAIN)[1])["items"][2]["kind"] == "Job"


def steps_of(run, *arguments):
    """The container of each of a workflow's tasks."""
    from hera.workflows.models import Workflow

    status, printed, errors = run(*arguments)
    assert status == 0, errors
    workflow = yaml.safe_load(printed)
    # The schema's classes drop a key that they do not know.
    assert json.loads(Workflow(**workflow).model_dump_json(by_alias=True, exclude_unset=True)) == workflow
    templates, found = {each["name"]: each for each in workflow["spec"]["templates"]}, {}
    assert [(each["name"], each.get("dependencies")) for each in templates["main"]["dag"]["tasks"]] == [
        ("plan", None),
        ("train", ["plan"]),
        ("export", ["train"]),
    ]
    for task in ("plan", "train"):
        resources = [templates[step["template"]]["resource"] for (step,) in templates[task]["steps"]]
        texts = [
            re.sub(r"\{\{workflow\.name}}(?=-plan|-train)", "tune-x7", each["manifest"]) for each in resources
        ]
        assert "{{" not in "".join(texts)
        job = validated(list(map(yaml.safe_load, texts)))["Job"]
        assert resources[-1]["successCondition"] == f"status.succeeded == {job['spec']['completions']}"
        found[task] = main_of(job)
    return found | {"export": templates["export"]["container"]}


def test_a_workflow_waits_for_all_pods_and_its_commands_follow_each_other(run, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("{{data}}.txt").write_text("\n".join(LINES))
    train = ["train", folder, "--data", "{{data}}.txt", "--out", "{{run}}", "--steps", "2", "--length", "8"]
    train += ["--lora", "2", "--devices", "cpu"]
    steps = steps_of(run, *POD, "--argo", "--hosts", "3", "--mount", str(tmp_path), "--", *train)
    for task, container in steps.items():
        assert not Path("{{run}}/model").exists()
        line, _ = expanded(container)
        status, _, errors = run(*line[line.index("shardwise") + 1 :])
        assert status == 0, (task, errors)
    assert f"--plan={tmp_path}/shardwise-plan.json" in steps["train"]["args"]
    tuned, start = (tf.AutoModelForCausalLM.from_pretrained(each) for each in ("{{run}}/model", folder))
    assert not tuned.model.layers[0].mlp.up_proj.weight.equal(start.model.layers[0].mlp.up_proj.weight)
    elastic = steps_of(run, *POD, "--argo", "--hosts", "3", "--min-hosts", "2", *TRAIN)
    assert not any(each.startswith("--plan") for each in elastic["train"]["args"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--name", "No Name", *TRAIN], "--name 'No Name' is invalid"),
        (["--image", "{{x}}", *TRAIN], "--image"),
        (["--min-hosts", "3", *TRAIN], "more than --hosts"),
        (["--gpus", "1", "--rdma", "hca=1", *TRAIN], "--rdma 'hca=1' is invalid"),
        (["--gpus", "1", "--rdma", "rdma/hca=0", *TRAIN], "--rdma"),
        (["--rdma", "rdma/hca", *TRAIN], "give --gpus"),
        (["--ram", "lots", *TRAIN], "lots"),
        ([*TRAIN, "--out", "../elsewhere"], "would be lost"),
        ([*TRAIN, "--stepz", "3"], "--stepz"),
        (["--argo", "--", "generate", "m"], "plans, trains and exports"),
        (["--", "rm", "-rf"], "no .py script"),
    ],
)
def test_mistakes_are_refused(run, arguments, cause):
    status, printed, errors = run(*POD, *arguments)
    assert status and not printed and cause in errors


def container_for(run, *flags):
    return main_of(validated(list(yaml.safe_load_all(run(*POD, *flags, *TRAIN)[1])))["Job"])


@pytest.fixture
def start_pod(run, monkeypatch):
    """Runs a pod's command up to `torchrun`, and gives the arguments of that."""

    def start_pod(index, *flags):
        line, _ = expanded(container_for(run, *flags))
        started = []
        monkeypatch.setenv("JOB_COMPLETION_INDEX", str(index))
        monkeypatch.setattr(pod.os, "execvp", lambda _, arguments: started.extend(arguments))
        monkeypatch.setattr(pod, "signal", mock.Mock())
        pod.main(*line[line.index(pod.__name__) + 1 :])
        return started

    return start_pod


def test_a_pod_that_cannot_use_its_gpus_fails(start_pod, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for visible, cause in (("", "can use none.*LD_LIBRARY_PATH"), ("a", "only 1 of 2")):
        show_gpus(monkeypatch, visible)
        with pytest.raises(SystemExit, match=f"^error: this pod has asked for GPUs.*{cause}"):
            start_pod(0, "--gpus", "2")
    show_gpus(monkeypatch, "ab")
    assert "--nproc-per-node=2" in start_pod(0, "--gpus", "2")


def test_a_pod_waits_for_the_first_until_the_join_timeout(start_pod, monkeypatch):
    monkeypatch.setattr(pod, "SECONDS_BETWEEN_TRIES", 0.05)
    unknown = socket.gaierror("no such name")
    connect = mock.Mock(side_effect=[unknown, ConnectionRefusedError(), mock.Mock()])
    monkeypatch.setattr(socket, "create_connection", connect)
    assert start_pod(1)[1].startswith("--rdzv-conf=is_host=0,join_timeout=3600,")
    assert connect.call_count == 3 and connect.call_args.args[0] == ("shardwise-0.shardwise", pod.PORT)
    connect.side_effect = unknown
    with pytest.raises(SystemExit, match=r"did not answer within 1 s.*no such name.*--join-timeout"):
        start_pod(1, "--join-timeout", "1")


def test_rdma_devices_go_to_the_pods_that_train(run):
    flags = ["--gpus", "8", "--rdma", "rdma/hca", "--rdma", "nvidia.com/ib_a=4"]
    steps = steps_of(run, *POD, "--argo", *flags, *TRAIN)
    assert steps["train"]["resources"]["limits"] == {
        "nvidia.com/gpu": "8",
        "rdma/hca": "1",
        "nvidia.com/ib_a": "4",
    }
    for plain in (steps["export"], container_for(run, "--gpus", "8")):
        assert "rdma/hca" not in plain["resources"]["limits"]
        assert plain["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        }


@pytest.mark.skipif(os.geteuid() or not shutil.which("setpriv"), reason="needs root and setpriv")
def test_a_pod_with_rdma_runs_as_its_user_and_may_lock_memory(run):
    main = container_for(run, "--gpus", "1", "--rdma", "rdma/hca")
    added = "".join(f",+{name.lower()}" for name in main["securityContext"]["capabilities"]["add"])
    runtime = ["setpriv", "--no-new-privs", f"--bounding-set=-all{added}", "--"]
    prefix = main["command"][: main["command"].index("python3")]
    status = subprocess.check_output([*runtime, *prefix, "cat", "/proc/self/status"], text=True)
    fields = {name: words for name, *words in map(str.split, status.splitlines())}
    ipc_lock = 1 << 14
    assert fields["Uid:"] == ["1000"] * 4
    assert int(fields["CapEff:"][0], 16) == int(fields["CapPrm:"][0], 16) == ipc_lock


def on_pods(container, work):
    """Run the command line on two hosts, whose DNS is a file."""
    with Network(2) as network:
        names = "".join(f"{each} shardwise-{at}.shardwise\n" for at, each in enumerate(network.addresses))
        (work / "names").write_text(f"127.0.0.1 localhost\n{names}")
        named = ["unshare", "--mount", "sh", "-c", 'mount --bind names /etc/hosts && exec "$@"', "sh"]
        pods = []
        for host, address in enumerate(network.addresses):
            line, variables = expanded(container, POD_IP=address, JOB_COMPLETION_INDEX=str(host))
            variables |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
            options = {"env": os.environ | variables, "cwd": work, "stdout": subprocess.PIPE, "text": True}
            pods.append(network.start(host, [*named, *line], **options))
        printed = [each.communicate(timeout=300)[0] for each in pods]
        assert [each.returncode for each in pods] == [0, 0]
    return printed


@pytest.mark.hosts
@pytest.mark.quick_cases()
def test_the_container_trains_on_two_hosts(run, folder, tmp_path):
    (tmp_path / HOSTILE[1]).write_text("\n".join(LINES))
    train = [
        "train",
        folder,
        "--data",
        HOSTILE[1],
        "--format",
        "text",
        "--out",
        HOSTILE[2],
        "--steps",
        "3",
        "--length",
        "8",
        "--json",
    ]
    *_, job = yaml.safe_load_all(run(*POD, "--mount", str(tmp_path), "--", *train)[1])
    first, other = on_pods(main_of(job), tmp_path)
    assert len(json.loads(first)["plan"]["devices"]) == 2 and not other
    assert len(losses(tmp_path / HOSTILE[2])) == 3


@pytest.mark.hosts
def test_a_script_gets_its_arguments_as_they_were_given(run, tmp_path):
    (tmp_path / "echo.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    *_, job = yaml.safe_load_all(run(*POD, "--", "echo.py", *HOSTILE)[1])
    assert list(map(json.loads, on_pods(main_of(job), tmp_path))) == [HOSTILE] * 2


def test_a_deployment_that_serves(run):
    status, text, _ = run(*POD, "--gpus", "2", "--secret", "keys", "--", "serve", "a/model", "--port", "9000")
    validated(objects := list(yaml.safe_load_all(text)))
    deployment, service = objects
    assert not status and deployment["spec"]["replicas"] == 1 and service["spec"]["ports"][0]["port"] == 9000
    assert expanded(main_of(deployment))[0][3:] == [
        "shardwise",
        "serve",
        "--host",
        "0.0.0.0",
        "a/model",
        "--port",
        "9000",
    ]
    for flags in (
        ["--", "serve", "a/model"],
        ["--secret", "keys", "--", "serve", "a/model", "--api-key=sesame"],
    ):
        status, text, errors = run(*POD, *flags)
        assert status == 1 and "SHARDWISE_API_KEY" in errors and "sesame" not in text + errors
