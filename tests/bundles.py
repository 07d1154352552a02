"""Bundles for tests that need no files. Their versions are numbers, which give the stamps."""

import hashlib

from rollout.model.bundle import Bundle
from rollout.model.release import Catalogue

from fleets import PLATFORMS

PLATFORM = PLATFORMS["clemente"]


def bundle(name, extends=None, fix=False, requires=None, kind="compute", **targets):
    common = {"file": name, "platforms": "clemente", "kind": kind}
    common |= {"activation": "controller_reset"} if fix else {}
    images = [
        {"sha256": hashlib.sha256(f"{name} {target}".encode()).hexdigest()}
        | {"target": target, "expect": expect, **common}
        for target, expect in targets.items()
    ]
    return Bundle(name=name, extends=extends, requires=requires, images=images)


def catalogue_of(bundles, stamped=True, banned=()):
    stamps = {
        image.sha256: {name: round(float(to[0]) * 10) for name, to in image.expect.items()}
        for each in bundles
        for image in each.images
    }
    return Catalogue(bundles, stamps if stamped else {}, banned)
