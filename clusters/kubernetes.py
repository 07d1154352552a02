"""A Kubernetes control plane on loopback. There is no kubelet, so a thread plays them all."""

import json
import os
import secrets
import shutil
import ssl
import tempfile
import threading
from collections.abc import Sequence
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
_PATHS = {
    "Namespace": "/api/v1/namespaces",
    "Node": "/api/v1/nodes",
    "ClusterRole": "/apis/rbac.authorization.k8s.io/v1/clusterroles",
    "ClusterRoleBinding": "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings",
}


def _now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


class Kubernetes(ExitStack):
    def __init__(self, nodes: Sequence[str], gpus: int = 4) -> None:
        super().__init__()
        if not all(shutil.which(program, path=_PATH) for program in _PROGRAMS):
            raise NotInstalledError("Kubernetes needs its servers: run `make clusters`")
        self.slow_to_end: set[str] = set()  # nodes whose pods stay while they are listed here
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
        granted = self.call(
            "POST", "/api/v1/namespaces/rollout/serviceaccounts/rollout/token", {"spec": {}}
        )
        return self._kubeconfig("rollout", granted["status"]["token"])

    def call(self, method: str, path: str, body: Object | None = None) -> Object:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        reply = self._client.request(method, path, json=body, headers={"Content-Type": kind})
        if not reply.is_success:
            raise RuntimeError(f"{method} {path}: {reply.text}")
        return dict(reply.json())

    def create(self, document: Object) -> Object:
        version, kind = document["apiVersion"], document["kind"]
        group = f"/apis/{version}" if "/" in version else f"/api/{version}"
        namespace = document["metadata"].get("namespace", "default")
        path = _PATHS.get(kind) or f"{group}/namespaces/{namespace}/{kind.lower()}s"
        return self.call("POST", path, document)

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
        kinds = ["batch/v1/jobs", "policy/v1/poddisruptionbudgets", "apps/v1/deployments"]
        kinds += ["apps/v1/statefulsets", "apps/v1/daemonsets", "apps/v1/replicasets"]
        for group, _, kind in (each.rpartition("/") for each in kinds):
            path = f"/apis/{group}/namespaces/default/{kind}"
            self.call("DELETE", path, {"propagationPolicy": "Background"})
        everything = "/api/v1/namespaces/default/pods"
        wait_for(lambda: not self.call("DELETE", everything)["items"], "the last pods")
        self.call("PATCH", "/api/v1/namespaces/default", {"metadata": {"annotations": None}})
        self.call("DELETE", "/api/v1/nodes")
        for node in nodes:
            self.add_node(node, gpus)

    def pods(self) -> list[Object]:
        return list(self.call("GET", "/api/v1/pods")["items"])

    def _play_kubelets(self, stop: threading.Event) -> None:
        while not stop.wait(0.2):
            for pod in self.pods():
                with suppress(RuntimeError):  # it has gone meanwhile
                    self._play_kubelet(pod)

    def _play_kubelet(self, pod: Object) -> None:
        metadata, node = pod["metadata"], pod["spec"].get("nodeName")
        path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"
        if "deletionTimestamp" in metadata and node not in self.slow_to_end:
            if pod["status"]["phase"] != "Failed":
                self.call("PATCH", f"{path}/status", {"status": {"phase": "Failed"}})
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
