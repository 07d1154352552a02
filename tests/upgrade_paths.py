"""Further bundles for an emulated site, and what its devices run."""

from rollout.emulator.files import write_bundle
from rollout.files.home import Home


def add_bundle(site, name, release, **options):
    """Add a bundle of a release, and return its name. The options are `write_bundle`'s."""
    site.ok("bundle", "add", write_bundle(site.emulated, Home(site.path), name, release, **options))
    return name


def install(site, release, *names):
    """Put these devices, or all, on a release behind rollout's back. They keep their serials."""
    for name in names or site.devices:
        for part in site.devices[name].parts.values():
            for slot in (part.active, part.inactive):
                slot.version, slot.stamp = part.family.version(release), part.family.stamp(release)


def bmc_releases(site):
    """Return the release of each compute tray's BMC."""
    trays = (tray for pod in site.emulated.pods.values() for tray in pod.trays)
    return [tray.parts["FW_BMC_0"].active.stamp for tray in trays]
