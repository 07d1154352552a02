"""Generates JSON Schemas of the YAML files, for editors and for a site's own CI."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from rollout.files.netbox import NetBoxMapping
from rollout.files.platforms import NOT_WRITTEN
from rollout.files.site import Site
from rollout.model.bundle import Bundle
from rollout.model.dialect import Dialect
from rollout.model.jobs import Jobs
from rollout.model.platform import Platform
from rollout.model.policy import Policy
from rollout.model.values import listed

MODELS: dict[str, type[BaseModel]] = {
    "site": Site,
    "bundle": Bundle,
    "policy": Policy,
    "jobs": Jobs,
    "netbox": NetBoxMapping,
    "platform": Platform,
    "dialect": Dialect,
}


class _AsWritten(GenerateJsonSchema):
    """Generates a schema that accepts a file as other YAML readers see it.

    They find numbers and booleans where we read every scalar as text.
    """

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}

    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        many = super().function_before_schema(schema)
        if schema["function"]["function"] is listed:
            return {"anyOf": [many["items"], many]}
        return many

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Allow null for an optional key, since a key with no value means its default."""
        inner = super().default_schema(schema)
        default = {"default": inner.pop("default")} if "default" in inner else {}
        return self.get_union_of_schemas([inner, {"type": "null"}]) | default

    def model_fields_schema(self, schema: core_schema.ModelFieldsSchema) -> JsonSchemaValue:
        fields = {
            name: field
            for name, field in schema["fields"].items()
            if not field.get("serialization_exclude")
        }
        return super().model_fields_schema({**schema, "fields": fields}) | {
            "additionalProperties": False
        }

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema(kind: str) -> dict[str, Any]:
    schema = MODELS[kind].model_json_schema(schema_generator=_AsWritten)
    if kind in NOT_WRITTEN:
        # It is named by its file, and may inherit any key.
        for key in NOT_WRITTEN[kind]:
            del schema["properties"][key]
        schema["properties"]["extends"] = {"type": "string"}
        for part in (schema, *schema["$defs"].values()):
            part.pop("required", None)
    return {"$schema": _AsWritten.schema_dialect} | schema | {"title": f"A rollout {kind} file"}
