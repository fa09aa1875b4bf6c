"""JSON Schemas, from the registries. Those of YAML files serve editors, and `validate` judges."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from robustgate.checks.base import CHECKS, SCENE_CHECKS, Requirement
from robustgate.checks.cases import ALIASES
from robustgate.checks.regression import comparable_checks
from robustgate.config.base import Named, as_list
from robustgate.config.sampling import Sampling
from robustgate.envs.settings import ENVIRONMENTS, of_its_kind
from robustgate.formats.base import FORMATS
from robustgate.report.files import ResultsFile
from robustgate.stats.decision import Verdict
from robustgate.threats.base import THREATS
from robustgate.threats.model import validated_threat

_IMPORT_PATH = {"type": "string", "pattern": ":"}


def _one_or_many(schema: JsonSchemaValue) -> JsonSchemaValue:
    return {"anyOf": [schema, {"type": "array", "items": schema, "minItems": 1}]}


def _by(key: str, variants: Mapping[str, JsonSchemaValue], *others: object) -> JsonSchemaValue:
    """A mapping whose `key` says which keys it has."""
    return {
        "type": "object",
        "required": [key],
        "properties": {key: {"anyOf": [{"enum": list(variants)}, *others]}},
        "allOf": [
            {"if": {"properties": {key: {"const": name}}}, "then": schema}
            for name, schema in variants.items()
        ],
    }


class _AsWritten(GenerateJsonSchema):
    """pydantic describes a model once its shorthands are expanded. This lets them pass."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def of(self, model: type[BaseModel]) -> JsonSchemaValue:
        return self.generate_inner(TypeAdapter(model).core_schema)

    def defined(self, name: str, build: Callable[[], JsonSchemaValue]) -> JsonSchemaValue:
        return self.generate_inner(core_schema.any_schema(ref=name, metadata=_built_by(build)))

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        function, inner = schema["function"]["function"], schema["schema"]
        if "json_schema_input_schema" in schema or inner["type"] == "model-fields":
            return super().function_before_schema(schema)
        if function is validated_threat:
            return self.defined("Attack", self._threat)
        if function is of_its_kind:
            return self.defined("Env", self._env)
        if inner["type"] == "tuple" and "variadic_item_index" in inner:
            items = self.generate_inner(inner["items_schema"][0])
            return _one_or_many(items) if function is as_list else {}
        return self.generate_inner(inner) if inner["type"] == "nullable" else {}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        """With no `type`, so that a shorthand such as a lone number passes."""
        model, keys = schema["cls"], super().model_schema(schema)["properties"]
        if issubclass(model, Requirement):
            keys = self._requirement(model, keys)
        found = {"properties": keys, "additionalProperties": False}
        if "kwargs" in keys and "name" in keys:  # beside an import path, any key is an argument
            found = {"if": {"properties": {"name": _IMPORT_PATH}}, "else": found}
        if issubclass(model, Named):
            return {"if": {"type": "object"}, "then": found, "else": keys["name"]}
        return found

    def _requirement(self, model: type[Requirement], keys: JsonSchemaValue) -> JsonSchemaValue:
        if keys.pop("measured", None) is not None:  # whose keys are written beside its own
            inner: JsonSchemaValue = {
                key: {} for x in comparable_checks().values() for key in x.model_fields
            }
            keys = inner | keys | {"metric": {"enum": list(comparable_checks())}, "score": {}}
        keys |= {key: _one_or_many(keys[key]) for key in model.AXES if keys.get(key)}
        keys |= {"name": {"type": "string"}}
        keys |= {"env": {"type": "object", "minProperties": 1}} if model.TAKES_ENV else {}
        keys |= {"budgets": keys["budget"]} if "attacks" in keys else {}
        return keys | {alias: keys[key] for alias, key in ALIASES.items() if key in keys}

    def _threat(self) -> JsonSchemaValue:
        mapping = _by("name", {name: self.of(x) for name, x in THREATS.items()}, _IMPORT_PATH)
        return {"anyOf": [{"enum": list(THREATS)}, _IMPORT_PATH, mapping]}

    def _env(self) -> JsonSchemaValue:
        return {"anyOf": [self.of(each) for each in ENVIRONMENTS.values()]}

    def victim(self) -> JsonSchemaValue:
        return _by("format", {name: self.of(x) for name, x in FORMATS.items()}, _IMPORT_PATH)

    def thresholds(self) -> JsonSchemaValue:
        checks = {name: self.of(model) for name, model in CHECKS.items()}
        for name, each in SCENE_CHECKS.items():
            checks[name] = {
                "if": {"required": ["scenes"]},
                "then": self.of(each),
                "else": checks[name],
            }
        requirement = _by("check", checks)
        keys = self.resolve_ref_schema(self.of(Sampling))["properties"] | {
            "victim": {"anyOf": [{"type": "string"}, self.victim()]},
            "include": {},
            "requirements": _one_or_many(self.defined("Requirement", lambda: requirement)),
        }
        free: JsonSchemaValue = {"^(x-|\\.)": {}}
        return {
            "type": "object",
            "properties": keys,
            "patternProperties": free,
            "additionalProperties": False,
        }


def _built_by(build: Callable[[], JsonSchemaValue]) -> dict[str, object]:
    return {"pydantic_js_functions": [lambda *_: build()]}


def _document(build: Callable[[_AsWritten], JsonSchemaValue]) -> JsonSchemaValue:
    generator = _AsWritten()
    root = core_schema.any_schema(metadata=_built_by(lambda: build(generator)))
    return {"$schema": generator.schema_dialect, **generator.generate(root)}


def victim_schema() -> JsonSchemaValue:
    return _document(_AsWritten.victim)


def thresholds_schema() -> JsonSchemaValue:
    return _document(_AsWritten.thresholds)


def results_schema() -> JsonSchemaValue:
    """Of `results.json`, with each check's own `details`. A check that ended in error has none."""
    models = {"": ResultsFile} | {name: model.DETAILS for name, model in CHECKS.items()}
    adapters = [(name, "validation", TypeAdapter(each)) for name, each in models.items()]
    found, shared = TypeAdapter.json_schemas(adapters)  # type: ignore[arg-type]
    details = {name: found[name, "validation"] for name in CHECKS}
    for name in SCENE_CHECKS:
        details[name] = {"anyOf": [details[name], details["attack_success_rate"]]}
    shared["$defs"]["Result"]["allOf"] = [
        {
            "if": {"properties": {"check": {"const": name}, "details": {"minProperties": 1}}},
            "then": {"properties": {"details": details[name]}},
        }
        for name in CHECKS
    ]
    verdicts = list(map(str, Verdict))
    shared["$defs"]["Result"]["properties"]["verdict"] = {"enum": verdicts}
    shared["$defs"]["ResultsFile"]["properties"]["verdict"] = {"enum": [*verdicts, "partial"]}
    return {"$schema": GenerateJsonSchema.schema_dialect, **found["", "validation"], **shared}
