"""Remove from a capture whatever identifies the device or its site.

Text is kept only under keys that are known to describe a model rather than one machine. All other
text is replaced, so a vendor's own fields can't leak. Serial numbers, names and addresses are also
removed from the text that is kept, and from the URIs.
"""

import ipaddress
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rollout.devices.transport.http import Resource

REDACTED = "REDACTED"

_KEPT = re.compile(
    r"@odata\.(id|type|context)|.*@odata\.nextLink|@Redfish\.ActionInfo|target|Id|Name|Vendor"
    r"|Product|Manufacturer|Model|PartNumber|SoftwareId|MessageId|DeviceClass|ApplyTime|Health"
    r"|HealthRollup|Severity|PortProtocol|PowerRestorePolicy|UpdateOptionSupport|SupportedValues"
    r"|(Multipart)?HttpPushUri|(Start|End|LastReset)Time|.*(AllowableValues|State|Status|Type|Version)"
)
_SERIAL = re.compile(r".*(Serial(Number|Num|No)?|ServiceTag|ServiceCode|AssetTag|SKU|NodeID)", re.I)
_UUID = re.compile(r".*(UUID|GUID)", re.I)
_PRIVATE = re.compile(
    r".*(HostName|FQDN|Domain(Name)?|CommonName|UserName|Password|Address(es)?|Identification)",
    re.I,
)
_OF_THE_MODEL = ("Model", "PartNumber", "Vendor", "Manufacturer", "Product")
_PLACES = ("Location", "PostalAddress", "Placement", "Contacts", "Payload")  # dropped whole

_URL = re.compile(r"\b[a-z]+://[^/\s]+", re.I)
_A_UUID = re.compile(r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", re.I)
_A_MAC = re.compile(r"(?<![0-9a-f])[0-9a-f]{2}([:-])[0-9a-f]{2}(\1[0-9a-f]{2}){4,}", re.I)
_AN_ADDRESS = re.compile(r"(?<![\w.])(\d{1,3}(\.\d{1,3}){3}|[0-9a-f]*:[0-9a-f:]+)(?!\.?\w)", re.I)
# Shorter text, such as a host called `bmc`, is too likely to be part of an ordinary id.
_SHORTEST_SOUGHT = 5


def anonymise(bodies: Mapping[str, Resource], secrets: Iterable[str] = ()) -> dict[str, Resource]:
    """Return an anonymous copy. `secrets` is more text to remove, such as the device's address."""
    names = _Pseudonyms(bodies, secrets)
    return {names.scrub(uri): names.clean(body) for uri, body in bodies.items()}


def _texts(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            yield from _texts(inner, inner_key)
    elif isinstance(value, list):
        for inner in value:
            yield from _texts(inner, key)
    elif isinstance(value, str):
        yield key, value.strip()


def _names_nothing(text: str) -> bool:
    return text.strip("0x- ").upper() in ("", "NA", "N/A")


class _Pseudonyms:
    """This replaces equal values with equal pseudonyms, since a rollout compares serial numbers."""

    def __init__(self, bodies: Mapping[str, Resource], secrets: Iterable[str]) -> None:
        self._of: dict[str, str] = {}
        texts = list(_texts(dict(bodies)))
        for key, text in texts:
            if _SERIAL.fullmatch(key) and not _names_nothing(text):
                self._stand_in(text, "SN{:06}")
        private = [*(text for key, text in texts if _PRIVATE.fullmatch(key)), *secrets]
        private += [text.partition(".")[0] for text in private if text[:1].isalpha()]
        private += [re.sub("[:-]", "", text) for _, text in texts if _A_MAC.fullmatch(text)]
        for text in private:
            self._stand_in(text, "name-{}")
        # Some vendors repeat their name or the model as the SKU, the asset tag or the host's name.
        models = " ".join(text for key, text in texts if key in _OF_THE_MODEL).casefold()
        models += " redfish system localhost idrac"
        sought = [
            text
            for text in self._of
            if len(text) >= _SHORTEST_SOUGHT and not _names_nothing(text)
            if not re.search(rf"\b{re.escape(text)}\b", models)
        ]
        alternatives = "|".join(map(re.escape, sorted(sought, key=len, reverse=True)))
        self._sought = re.compile(alternatives or "(?!)", re.I)

    def _stand_in(self, text: str, form: str) -> str:
        return self._of.setdefault(text.casefold(), form.format(len(self._of) + 1))

    def _uuid(self, text: str) -> str:
        return self._of.setdefault(text.casefold(), str(uuid.UUID(int=len(self._of) + 1)))

    def scrub(self, text: str, is_version: bool = False) -> str:
        """Replace the private parts of a text.

        A version may look like an IP address, and is kept.
        """
        text = self._sought.sub(
            lambda found: self._stand_in(found[0], "name-{}"), _URL.sub("", text)
        )
        text = _A_UUID.sub(lambda found: self._uuid(found[0]), text)
        text = _A_MAC.sub(lambda found: self._stand_in(found[0], "mac-{}"), text)
        return text if is_version else _AN_ADDRESS.sub(self._address, text)

    def _address(self, found: re.Match[str]) -> str:
        try:
            ipaddress.ip_address(found[0])
        except ValueError:
            return found[0]
        return self._stand_in(found[0], "address-{}")

    def clean(self, value: Any, key: str = "") -> Any:
        """Return an anonymous copy of a JSON value that was found under `key`."""
        if isinstance(value, dict):
            kept = ((k, v) for k, v in value.items() if k not in _PLACES)
            return {self.scrub(k): self.clean(v, k) for k, v in kept}
        if isinstance(value, list):
            return [self.clean(each, key) for each in value]
        is_private = _SERIAL.fullmatch(key) or _PRIVATE.fullmatch(key)
        if not isinstance(value, str):
            return 0 if is_private and type(value) in (int, float) else value
        if _names_nothing(value):
            return value
        if _SERIAL.fullmatch(key):
            return self._stand_in(value.strip(), "SN{:06}")
        if _UUID.fullmatch(key):
            return self._uuid(value)
        return self.scrub(value, key.endswith("Version")) if _KEPT.fullmatch(key) else REDACTED
