"""A Kubernetes control plane on loopback. There is no kubelet, so a thread plays them all."""

import json
import os
import re
import secrets
import shutil
import ssl
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import httpx2
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from clusters import CACHE, NotInstalledError, wait_for
from rollout.processes import child_process, free_port

Object = dict[str, Any]

_PATH = f"{CACHE}/kubernetes/bin:{os.environ.get('PATH', '')}"
_PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
_RBAC = Path(__file__).parents[1] / "examples" / "kubernetes-rbac.yaml"
_CONTROLLERS = "disruption,replicaset,deployment,statefulset,daemonset,job,garbagecollector"
_CLUSTER_WIDE = re.compile("Namespace|Node|ClusterRole.*|CustomResourceDefinition|Mutating.*")
_ADMISSION = "admissionregistration.k8s.io/v1beta1"


def path_of(document: Object) -> str:
    version, kind, metadata = document["apiVersion"], document["kind"], document["metadata"]
    group = f"/apis/{version}" if "/" in version else f"/api/{version}"
    if not _CLUSTER_WIDE.fullmatch(kind):
        group += f"/namespaces/{metadata.get('namespace', 'default')}"
    return f"{group}/{re.sub('y$', 'ie', kind.lower())}s/{metadata['name']}"


def _now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


class Kubernetes(ExitStack):
    def __init__(self, nodes: Sequence[str], gpus: int = 4) -> None:
        super().__init__()
        if not all(shutil.which(program, path=_PATH) for program in _PROGRAMS):
            raise NotInstalledError("Kubernetes needs its servers: run `make clusters`")
        self.slow_to_end: set[str] = set()  # nodes whose pods stay while they are listed here
        self.exit_code = 143  # of every pod that gets SIGTERM
        self.controllers: list[Callable[[], None]] = []  # each runs after the kubelets' turn
        self.custom_kinds: list[str] = []  # as group/version/plural
        with ExitStack() as stack:
            self.path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kube-")))
            self._start(stack)
            self.kubeconfig = self._install_rbac()
            for node in nodes:
                self.add_node(node, gpus)
            stop = threading.Event()
            kubelets = threading.Thread(target=self._play_kubelets, args=[stop])
            kubelets.start()
            stack.callback(kubelets.join)
            stack.callback(stop.set)
            self.push(stack.pop_all())

    def _spawn(self, stack: ExitStack, program: str, **flags: object) -> None:
        log = stack.enter_context((self.path / f"{program}.log").open("wb"))
        command = [program, *(f"--{k.replace('_', '-')}={v}" for k, v in flags.items())]
        child = stack.enter_context(child_process(command, log, log, {"PATH": _PATH}))
        stack.callback(child.kill)  # nothing of it is kept

    def _start(self, stack: ExitStack) -> None:
        path, token = self.path, secrets.token_hex(16)
        etcd, peer, port = (f"127.0.0.1:{free_port()}" for _ in range(3))
        self._url, self._ca = f"https://{port}", path / "apiserver.crt"
        (path / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        key = ec.generate_private_key(ec.SECP256R1())
        pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
        (path / "key").write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.TraditionalOpenSSL, plain)
        )
        self._spawn(
            stack,
            "etcd",
            data_dir=path / "etcd",
            listen_client_urls=f"http://{etcd}",
            advertise_client_urls=f"http://{etcd}",
            listen_peer_urls=f"http://{peer}",
            initial_advertise_peer_urls=f"http://{peer}",
            initial_cluster=f"default=http://{peer}",
        )
        self._spawn(
            stack,
            "kube-apiserver",
            etcd_servers=f"http://{etcd}",
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port.rpartition(":")[2],
            endpoint_reconciler_type="none",
            cert_dir=path,
            service_account_key_file=path / "key",
            service_account_signing_key_file=path / "key",
            service_account_issuer="https://localhost",
            service_cluster_ip_range="10.0.0.0/24",
            token_auth_file=path / "tokens.csv",
            authorization_mode="RBAC",
            disable_admission_plugins="ServiceAccount,TaintNodesByCondition",
            feature_gates="MutatingAdmissionPolicy=true",
            runtime_config=f"{_ADMISSION}=true",
        )

        def answers() -> bool:
            with suppress(OSError, httpx2.HTTPError):
                trust, login = ssl.create_default_context(cafile=self._ca), f"Bearer {token}"
                self._client = httpx2.Client(
                    base_url=self._url,
                    verify=trust,
                    headers={"Authorization": login},
                    timeout=60,
                    trust_env=False,
                )
                return self._client.get("/readyz").is_success
            return False

        wait_for(answers, "kube-apiserver", 120)
        alone = {
            "kubeconfig": self._kubeconfig("admin", token),
            "secure_port": 0,
            "leader_elect": "false",
        }
        self._spawn(stack, "kube-controller-manager", controllers=_CONTROLLERS, **alone)
        self._spawn(stack, "kube-scheduler", **alone)

    def _kubeconfig(self, user: str, token: str) -> Path:
        cluster = {"server": self._url, "certificate-authority": str(self._ca)}
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
        }
        (self.path / user).write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))
        return self.path / user

    def _install_rbac(self) -> Path:
        """rollout gets the role that we ship, and nothing more."""
        for document in yaml.safe_load_all(_RBAC.read_text()):
            self.create(document)
        return self._log_in("rollout")

    def kubeconfig_with(self, user: str, rules: list[Object]) -> Path:
        """Return a login that has these rules in place of the role that we ship."""
        if (self.path / user).exists():
            return self.path / user
        _, account, role, binding = yaml.safe_load_all(_RBAC.read_text())
        for named in (binding["roleRef"], binding["subjects"][0]):
            named["name"] = user
        for document in (account, role | {"rules": rules}, binding):
            self.create(document | {"metadata": document["metadata"] | {"name": user}})
        return self._log_in(user)

    def _log_in(self, user: str) -> Path:
        path = f"/api/v1/namespaces/rollout/serviceaccounts/{user}/token"
        return self._kubeconfig(user, self.call("POST", path, {"spec": {}})["status"]["token"])

    def call(self, method: str, path: str, body: Object | None = None) -> Object:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        reply = self._client.request(method, path, json=body, headers={"Content-Type": kind})
        if not reply.is_success:
            raise RuntimeError(f"{method} {path}: {reply.text}")
        return dict(reply.json())

    def create(self, document: Object) -> Object:
        return self.call("POST", path_of(document).rpartition("/")[0], document)

    def mutate(self, name: str, plural: str, verb: str, when: str, values: dict[str, str]) -> None:
        """Act as a mutating webhook. `when` and each of `values`, by JSON pointer, are in CEL."""
        changes = (
            f"JSONPatch{{op: 'add', path: '{at}', value: {to}}}" for at, to in values.items()
        )
        rule = {
            "apiGroups": ["*"],
            "apiVersions": ["*"],
            "operations": [verb],
            "resources": [plural],
        }
        policy = {
            "matchConstraints": {"resourceRules": [rule]},
            "matchConditions": [{"name": "when", "expression": when}],
            "reinvocationPolicy": "Never",
            "mutations": [
                {"patchType": "JSONPatch", "jsonPatch": {"expression": f"[{', '.join(changes)}]"}}
            ],
        }
        for suffix, spec in (("", policy), ("Binding", {"policyName": name})):
            kind = {"apiVersion": _ADMISSION, "kind": f"MutatingAdmissionPolicy{suffix}"}
            self.create(kind | {"metadata": {"name": name}, "spec": spec})

    def add_node(self, name: str, gpus: int) -> None:
        capacity = {"cpu": "144", "memory": "900Gi", "pods": "110", "nvidia.com/gpu": str(gpus)}
        status = {"capacity": capacity, "conditions": [{"type": "Ready", "status": "True"}]}
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
        self.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})

    def set_agent(self, node: str, is_up: bool) -> None:
        ready = {
            "type": "Ready",
            "status": "True" if is_up else "Unknown",
            "lastTransitionTime": _now(),
        }
        self.call("PATCH", f"/api/v1/nodes/{node}/status", {"status": {"conditions": [ready]}})

    def node(self, name: str) -> Object:
        return self.call("GET", f"/api/v1/nodes/{name}")

    def busy_nodes(self) -> set[str]:
        def is_work(pod: Object) -> bool:
            return all(o["kind"] != "DaemonSet" for o in pod["metadata"].get("ownerReferences", ()))

        live = (pod for pod in self.pods() if pod["status"]["phase"] in ("Pending", "Running"))
        return {pod["spec"].get("nodeName") for pod in live if is_work(pod)} - {None}

    def held_nodes(self) -> set[str]:
        nodes = self.call("GET", "/api/v1/nodes")["items"]
        return {node["metadata"]["name"] for node in nodes if node["spec"].get("unschedulable")}

    def start_afresh(self, nodes: Sequence[str], gpus: int = 4) -> None:
        self.slow_to_end.clear()
        self.exit_code = 143
        kinds = [*self.custom_kinds, "batch/v1/jobs", "policy/v1/poddisruptionbudgets"]
        kinds += [f"apps/v1/{k}s" for k in ("deployment", "statefulset", "daemonset", "replicaset")]
        paths = [f"/apis/{'/namespaces/default/'.join(kind.rsplit('/', 1))}" for kind in kinds]
        paths += ["/api/v1/namespaces/default/pods"]
        at_once = {"propagationPolicy": "Background"}
        wait_for(
            lambda: not any([*(self.call("DELETE", p, at_once)["items"] for p in paths)]),
            "the last pods",
        )
        self.call("PATCH", "/api/v1/namespaces/default", {"metadata": {"annotations": None}})
        self.call("DELETE", "/api/v1/nodes")
        for node in nodes:
            self.add_node(node, gpus)

    def pods(self) -> list[Object]:
        return list(self.call("GET", "/api/v1/pods")["items"])

    def end_pod(self, name: str, exit_code: int, namespace: str = "default") -> None:
        ended = {"terminated": {"exitCode": exit_code, "finishedAt": _now()}}
        container = {"name": "main", "image": "none", "state": ended}
        status = {"phase": "Failed" if exit_code else "Succeeded", "containerStatuses": [container]}
        self.call("PATCH", f"/api/v1/namespaces/{namespace}/pods/{name}/status", {"status": status})

    def _play_kubelets(self, stop: threading.Event) -> None:
        while not stop.wait(0.2):
            for pod in self.pods():
                with suppress(RuntimeError):  # it has gone meanwhile
                    self._play_kubelet(pod)
            for controller in self.controllers:
                controller()

    def _play_kubelet(self, pod: Object) -> None:
        metadata, node = pod["metadata"], pod["spec"].get("nodeName")
        path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"
        if "deletionTimestamp" in metadata and node not in self.slow_to_end:
            if node and pod["status"]["phase"] not in ("Succeeded", "Failed"):
                self.end_pod(metadata["name"], self.exit_code, metadata["namespace"])
                return  # its controller gets a turn to see how it ended
            self.call(
                "DELETE", path, {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}}
            )
        elif node and pod["status"]["phase"] == "Pending":
            ready = [{"type": "Ready", "status": "True"}]
            self.call(
                "PATCH",
                f"{path}/status",
                {"status": {"phase": "Running", "conditions": ready, "startTime": _now()}},
            )


def workload(
    kind: str, name: str, pods: int, gpus: int, notes: Object | None = None, **spec: object
) -> Object:
    """A Job, a StatefulSet, a Deployment or a DaemonSet. `notes` are its pods' annotations."""
    resources = {"limits": {"nvidia.com/gpu": gpus}} if gpus else {}
    template: Object = {
        "metadata": {"labels": {"app": name}, "annotations": notes or {}},
        "spec": {"containers": [{"name": "main", "image": "none", "resources": resources}]},
    }
    if kind == "Job":
        template["spec"]["restartPolicy"] = "Never"
        spec = {"parallelism": pods, "completions": pods, "backoffLimit": 0} | spec
    else:
        spec |= {"selector": {"matchLabels": {"app": name}}}
        spec |= {} if kind == "DaemonSet" else {"replicas": pods}
    version = "batch/v1" if kind == "Job" else "apps/v1"
    return {
        "apiVersion": version,
        "kind": kind,
        "metadata": {"name": name},
        "spec": spec | {"template": template},
    }
