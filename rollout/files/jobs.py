"""Reads a jobs file."""

from collections.abc import Collection, Mapping
from pathlib import Path

from rollout.files.yaml_file import YamlFile
from rollout.model.errors import suggest
from rollout.model.jobs import Job, Jobs


def read_jobs(path: Path, gpus: Mapping[str, int], nodes: Collection[str]) -> list[Job]:
    """Read the jobs, and check them against the inventory's `nodes` and its `gpus` by pod.

    Every name must be known, because a misspelt one would make a busy pod look idle.
    """
    file = YamlFile(path)
    jobs = file.parse(Jobs).jobs
    known = gpus.keys()
    whole_pods: dict[str, str] = {}
    for j, job in enumerate(jobs):
        for r, replica in enumerate(job.replicas):
            here, name = ("jobs", j, "replicas", r, "pods"), f"{job.name}/{replica.name}"
            for pod in replica.pods:
                if pod not in known:
                    raise file.error(here, f"no pod is named {pod!r}. {suggest(pod, known)}")
                if replica.gpus is None and whole_pods.setdefault(pod, name) != name:
                    raise file.error(
                        here, f"{whole_pods[pod]} has all of {pod}. Give `gpus` where they share."
                    )
            for node in replica.nodes:
                if node not in nodes:
                    problem = f"no node is named {node!r}. {suggest(node, nodes)}"
                    raise file.error((*here[:-1], "nodes"), problem)
            if replica.pods and (replica.gpus or 0) > (most := sum(gpus[p] for p in replica.pods)):
                raise file.error((*here[:-1], "gpus"), f"its pods have only {most}. Lower it.")
    return jobs
