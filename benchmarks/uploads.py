"""The worker's memory while it uploads a 120 MB image to 200 emulated devices at once."""

import yaml

from benchmarks.harness import Bench, Targets, peak_mb

_UPLOADS = 200
_PODS = 12  # of 18 compute trays
_IMAGE_KIB = 120_000_000 // 1024 + 1


def main() -> None:
    with Bench() as bench:
        site = ("--pods", _PODS, "--platform", "clemente", "--speed", 10, "--no-random-faults")
        bench.serve("emulate", *site, "--image-kib", _IMAGE_KIB)
        worker = bench.serve("serve", "--port=0", "--ui-port=0")
        manifest = yaml.safe_load(bench.files.bundle.read_text())
        manifest["images"] = [image for image in manifest["images"] if image["target"] == "hgx"]
        bench.files.bundle.write_text(yaml.safe_dump(manifest))
        policy = {"waves": ["100%"], "stage_while_running": True, "limits": {"pods_staging": _PODS}}
        bench.files.policy.write_text(yaml.safe_dump(policy))
        bench.run("inventory", "import", bench.files.inventory)
        bench.run("bundle", "add", bench.files.bundle)
        plan = bench.run("plan", manifest["name"], "--policy", bench.files.policy).result["id"]
        bench.run("start", plan, "--yes")
        while not bench.record()["counts"].get("most_uploads_at_once"):
            bench.run("status", plan)
        # A pause lets the staging that has begun run to its end.
        pods = bench.run("pause", plan, "--wait", codes=(3,)).result["pods"].values()
        memory, at_once = peak_mb(worker), bench.record()["counts"]["most_uploads_at_once"]
    targets = Targets()
    targets.holds("every pod staged", all(pod["state"] == "staged" for pod in pods))
    targets.holds(f"{at_once} uploads at once", at_once >= _UPLOADS)
    targets.at_most("the worker's peak, in MB", round(memory), 500)
    targets.exit()


if __name__ == "__main__":
    main()
