"""`inventory scan` of over 1,000 emulated devices, by plain HTTP and by TLS with pinning."""

from benchmarks.harness import Bench, Targets

_PODS = 38  # of 27 devices


def main() -> None:
    targets = Targets()
    for how, options in (("HTTP", ()), ("TLS", ("--tls",))):
        with Bench() as bench:
            bench.serve("emulate", "--pods", _PODS, "--platform", "clemente", *options)
            bench.run("inventory", "import", bench.files.inventory)
            scan = bench.run("inventory", "scan")
        devices = scan.result["scanned"]
        targets.holds(f"{devices:,} devices read", devices >= 1000)
        targets.at_most(f"seconds by {how}", round(scan.seconds, 1), 15)
    targets.exit()


if __name__ == "__main__":
    main()
