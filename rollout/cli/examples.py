"""Holds the examples that end each command's help. A test parses every one."""

import typer

_ID = "261225-077f42"
_BUNDLE = "gb300-2026.12"

EXAMPLES = {
    "": ["demo", "init --scheduler slurm", "plan --help"],
    "demo": ["demo --keep"],
    "init": ["init --scheduler slurm"],
    "schema": ["schema policy > policy.schema.json"],
    "plan": [
        f"plan {_BUNDLE} --policy policy.yaml",
        f"plan {_BUNDLE} --select fabric=hall-a --compare",
    ],
    "capacity": ["capacity --active-gpus 32768 --platform clemente"],
    "start": [f"start {_ID}", f"start {_ID} --yes --wait --reason CHG-1042"],
    "pause": [f"pause {_ID} --wait --reason 'cooling work in hall-a'"],
    "resume": [f"resume {_ID}", f"resume {_ID} --budget 3h --reason 'slow boots are expected'"],
    "abort": [f"abort {_ID} --wait"],
    "approve": [f"approve {_ID} --reason 'the loss curve is unchanged'"],
    "rollback": [f"rollback {_ID}", f"rollback {_ID} --to gb300-2026.09 --wait"],
    "halt": ["halt --reason 'leak in row 4'", "halt --lift"],
    "recover": ["recover", "recover --yes --wait --reason 'restored last night'"],
    "converge": ["converge --dry-run", "converge --yes --wait"],
    "target set": [f"target set {_BUNDLE}", f"target set {_BUNDLE} --select fabric=hall-a"],
    "target list": ["target list --all"],
    "target clear": ["target clear 3", "target clear --select fabric=hall-a"],
    "pin add": ["pin add --select rack=r12 --until 30d --reason 'a customer benchmark'"],
    "pin list": ["pin list"],
    "pin lift": ["pin lift 2", "pin lift --select rack=r12"],
    "freeze add": ["freeze add launch --from 2027-02-01 --until 2027-02-14 --reason CHG-1107"],
    "freeze list": ["freeze list"],
    "freeze lift": ["freeze lift launch"],
    "holds": ["holds"],
    "repair": ["repair pod-11-c07 --wait", "repair pod-11-c07 pod-14-c02 --yes"],
    "status": ["status", f"status {_ID} --watch", f"status {_ID} --pod pod-11"],
    "list": ["list"],
    "events": [f"events {_ID} --all"],
    "audit": [f"audit {_ID}"],
    "report": [f"report {_ID} --html report.html"],
    "output": [f"output {_ID} --pod pod-11"],
    "log": ["log --limit 20", "log --by ana --command 'target set' --since 30d"],
    "reliability": ["reliability --since 30d", "reliability --suspects 20"],
    "serve": ["serve --metrics 9464"],
    "worker": ["worker --fabric hall-a --metrics 9464"],
    "doctor": ["doctor --bmcs 50"],
    "emulate": [
        "emulate --home try --pods 32 --fault 'pod-03-c0*=never_returns'",
        "emulate --home try --platform gb300-nvl72 --capture compute=tray.json",
        "emulate --home try --platform catalina --dialect bmcweb",
    ],
    "inventory import": [
        "inventory import racks.xlsx --dry-run",
        "inventory import https://netbox.example --netbox netbox.yaml",
        "inventory import nodes.csv --topology topology.conf",
    ],
    "inventory export": ["inventory export hall-a.xlsx --select fabric=hall-a"],
    "inventory retire": ["inventory retire pod-11-c07", "inventory retire --select pod=pod-11"],
    "inventory replace": ["inventory replace pod-11-c07 --serial 1822725031"],
    "inventory scan": ["inventory scan --select 'pod=pod-0*'"],
    "inventory probe": [
        "inventory probe a01-c01-bmc.example --save tray.json",
        "inventory probe pod-11-c07",
    ],
    "inventory list": ["inventory list", "inventory list --serial 1822725031 --as-of 2026-11-30"],
    "inventory drift": ["inventory drift --check", f"inventory drift {_BUNDLE}"],
    "inventory versions": [
        "inventory versions --component 'FW_BMC_*' --version GB3-2509-02.0",
        "inventory versions --as-of 2026-11-30 --select fabric=hall-a",
    ],
    "inventory history": ["inventory history pod-11-c07"],
    "inventory exclude": ["inventory exclude pod-11-c07 --reason RMA-88"],
    "bundle add": ["bundle add bundle.yaml"],
    "bundle remove": [f"bundle remove {_BUNDLE}"],
    "bundle list": ["bundle list"],
    "bundle show": [f"bundle show {_BUNDLE}"],
    "bundle promote": [f"bundle promote {_BUNDLE}"],
    "bundle ban": [f"bundle ban {_BUNDLE} --reason 'withdrawn by the vendor'"],
    "bundle inspect": ["bundle inspect tray-bmc.fwpkg --platform clemente --manifest bundle.yaml"],
    "pod retry": ["pod retry pod-11 --wait"],
    "pod skip": ["pod skip pod-12 --reason 'a customer demo'"],
    "pod verify": ["pod verify pod-11 --wait"],
    "pod handoff": ["pod handoff pod-11 --reason RMA-88"],
    "job list": ["job list"],
    "job ready": ["job ready 4182", "job ready notebook --end", "job ready 4182 --lift"],
    "job allow": ["job allow pretrain --for 1d --reason 'its owner agreed'"],
    "schedule create": [
        "schedule create nightly --cron '0 2 * * *' --timezone Europe/Oslo",
        "schedule create hourly --cron '0 * * * *' --converge",
    ],
    "schedule list": ["schedule list"],
    "schedule pause": ["schedule pause nightly"],
    "schedule resume": ["schedule resume nightly"],
    "schedule trigger": ["schedule trigger nightly --wait"],
    "schedule delete": ["schedule delete nightly"],
    "interruptions import": ["interruptions import december.csv --timezone America/Chicago"],
    "interruptions list": ["interruptions list --since 7d"],
    "api": ["api", "api --host 0.0.0.0 --tls-cert server.pem --tls-key server.key"],
    "token create": [
        "token create ada --role operator",
        "token create bo --role approver --fabric hall-a --expires 30d",
    ],
    "token list": ["token list --all"],
    "token revoke": ["token revoke ada --reason 'her laptop was lost'"],
    "db upgrade": ["db upgrade"],
}


def epilog(*commands: str) -> str:
    lines = [f"  rollout {example}" for command in commands for example in EXAMPLES[command]]
    # \b keeps the lines from being run together.
    return "\n".join(["\b", "Examples:" if len(lines) > 1 else "Example:", *lines])


def add_examples(app: typer.Typer, group: str = "") -> list[str]:
    """Add examples to the help of every command in `app`, and return the commands' names.

    A group shows the examples of its first command.
    """
    commands = []
    for part in app.registered_groups:
        assert part.typer_instance
        name = part.name if isinstance(part.name, str) else ""
        commands += (inner := add_examples(part.typer_instance, name or group))
        if name:
            part.epilog = epilog(inner[0])
    for command in app.registered_commands:
        assert command.callback
        commands.append(f"{group} {command.name or command.callback.__name__}".strip())
        command.epilog = epilog(commands[-1])
    return commands
