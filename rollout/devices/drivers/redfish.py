"""Read Redfish collections and follow links. Nothing here changes a device."""

from http import HTTPStatus

from rollout.devices.errors import DeviceError, NoAnswerError, RefusedError
from rollout.devices.transport.http import JsonApi, Resource, dig, objects_at, text_at
from rollout.model.discovery import last_segment

ROOT = "/redfish/v1"
# This stops a device whose pages link in a circle. A real inventory of 61 members took two pages.
_MOST_PAGES = 100


class Reader:
    """A reader fetches collections from one device, with $expand for as long as that works."""

    def __init__(self, redfish: JsonApi, expand: bool = False) -> None:
        self.redfish = redfish
        self.expand = expand
        self.expand_broke = False

    async def members(self, uri: str) -> list[Resource]:
        """Return every member's body, in one request if the device supports $expand."""
        bodies = [await self.body_of(link) for link in await self.links(uri)]
        return [body for body in bodies if body is not None]

    async def members_if_offered(self, uri: str | None) -> list[Resource]:
        """Return every member's body, or an empty list if there is no such collection."""
        try:
            return await self.members(uri) if uri else []
        except RefusedError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return []

    async def links(self, uri: str) -> list[Resource]:
        """Return a collection's entries: whole bodies if $expand works, and otherwise links."""
        if not self.expand or self.expand_broke:
            return await self._pages(uri)
        try:
            return await self._pages(f"{uri}?$expand=.($levels=1)")
        except (RefusedError, NoAnswerError):
            # A firmware upgrade can break $expand. If the device is down, this fails too.
            links = await self._pages(uri)
            self.expand_broke = True
            return links

    async def body_of(self, link: Resource) -> Resource | None:
        """Return the body behind a link, or None if it has gone since it was listed."""
        body = link if is_expanded(link) else await self.redfish.find(uri_of(link))
        return body and body | {"@odata.id": uri_of(link)}

    async def follow(self, resource: Resource | None, *keys: str) -> Resource | None:
        """Read the resource that `resource` links to under these keys, if there is one."""
        link = link_at(resource, *keys)
        return await self.body_of({"@odata.id": link}) if link else None

    async def _pages(self, uri: str) -> list[Resource]:
        links: list[Resource] = []
        page_uri: str | None = uri
        for _ in range(_MOST_PAGES):
            if page_uri is None:
                return links
            # A later page that is missing must not pass for a collection that doesn't exist.
            read = self.redfish.find if links else self.redfish.get
            page = await read(page_uri) or {}
            if page.get("Members@odata.count") == 0 and page.get("Members") is None:
                page |= {"Members": []}
            if not isinstance(page.get("Members"), list) or "error" in page:
                raise NoAnswerError(f"GET {page_uri}: the list of members is missing or partial")
            links += objects_at(page, "Members")
            page_uri = text_at(page, "Members@odata.nextLink")
        raise DeviceError(f"GET {uri}: it has over {_MOST_PAGES} pages")


def is_expanded(link: Resource) -> bool:
    return "Id" in link or any(not key.startswith("@") for key in link)


def link_at(resource: object, *keys: str) -> str | None:
    return text_at(resource, *keys, "@odata.id")


def links_at(resource: object, *keys: str) -> list[str]:
    return [link for each in objects_at(resource, *keys) if (link := link_at(each))]


def number_at(resource: object, key: str) -> int | None:
    number = dig(resource, key)
    return number if type(number) is int else None


def uri_of(resource: Resource) -> str:
    uri = link_at(resource)
    if uri is None:
        raise NoAnswerError("a member of a collection has no @odata.id")
    return uri


def id_of(resource: Resource) -> str:
    return text_at(resource, "Id") or last_segment(uri_of(resource))


def field_at(resource: object, field: str) -> str | None:
    """Return the text at a dotted path, such as `BootProgress.LastState`."""
    return text_at(resource, *field.split("."))
