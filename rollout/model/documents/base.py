"""What all documents share."""

from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer

# Scripts expect the offset as "+00:00", where pydantic would write "Z".
Timestamp = Annotated[datetime, PlainSerializer(datetime.isoformat, when_used="json")]

# A site with no Ethernet switches never sees such a field.
SwitchNames = Annotated[list[str], Field(exclude_if=lambda names: not names)]


class Document(BaseModel):
    """A result. Fields with `exclude=True` are for text views, and are not in its JSON."""

    # A short command uses one or two of these, and shouldn't pay for building the rest.
    model_config = ConfigDict(extra="forbid", defer_build=True)
