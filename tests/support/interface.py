"""The public interface, as one line for each fact that a user's program may rely on.

At a release, add its lines to those of the earlier ones:

    PYTHONPATH=tests .venv/bin/python -m support.interface | sort -u -o FILE - FILE
"""

import argparse
import dataclasses
import enum
import inspect
import json
import tempfile

import pydantic

import tailrace
from support.checkpoints import ROOT, save_tiny
from support.scripted import load_parts, scripted_front_end
from tailrace.batch.jobs.service import BatchService
from tailrace.cli import build_parser
from tailrace.config.server_args import ServerArgs
from tailrace.frontend.catalog import Catalog
from tailrace.serve import build_app
from tailrace.serve.routes import create_cluster_app


def describe(parts):
    with tempfile.TemporaryDirectory() as data_dir:
        front_end, _ = scripted_front_end(parts)
        batches = BatchService(front_end, data_dir)
        app = create_cluster_app(
            Catalog.of(front_end), batches, None, dict, ServerArgs("model"), api_key=None
        )
        return {
            *_python(),
            *_keys("key", ServerArgs),
            *_flags("tailrace", build_parser()),
            *_routes(app),
            *_metrics(front_end.metrics.registry),
            *_chart_values("", json.loads((ROOT / "helm/values.schema.json").read_text())),
        }


def _python():
    yield from _signature("tailrace.serve.build_app", build_app)
    for name in tailrace.__all__:
        kind = getattr(tailrace, name)
        if not isinstance(kind, type):
            continue
        yield f"class {name}"
        for base in kind.__mro__[1:]:
            if base in (ValueError, RuntimeError):
                yield f"class {name} is a {base.__name__}"
        if issubclass(kind, enum.Enum):
            yield from (f"member {name}.{member.name} = {member.value}" for member in kind)
        if dataclasses.is_dataclass(kind):
            yield from (f"field {name}.{field.name}" for field in dataclasses.fields(kind))
        if issubclass(kind, pydantic.BaseModel):
            yield from _keys(f"argument {name}", kind)
        for attribute in vars(kind):
            is_public = attribute == "__init__" or not attribute.startswith(("_", "model_"))
            if is_public and inspect.isroutine(method := getattr(kind, attribute, None)):
                yield from _signature(f"{name}.{attribute}", method)


def _signature(name, function):
    kinds = {
        "coroutine": inspect.iscoroutinefunction,
        "async generator": inspect.isasyncgenfunction,
        "function": callable,
    }
    kind = next(kind for kind, test in kinds.items() if test(function))
    yield f"call {name} is of the kind {kind}"
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        prefix = f"call {name} takes"
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"{prefix} any keyword"
        elif parameter.name != "self":
            is_required = parameter.default is parameter.empty
            yield f"{prefix} {parameter.name}, " + (
                "required" if is_required else f"by default {parameter.default!r}"
            )
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"{prefix} {parameter.name} at position {position}"


def _keys(prefix, model):
    for name, schema in model.model_json_schema()["properties"].items():
        yield f"{prefix} {name}, by default {schema.get('default')!r}"
        yield from (f"{prefix} {name} may be {value}" for value in schema.get("enum", ()))


def _flags(command, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _flags(f"{command} {name}", subparser)
            continue
        values = 1 if action.nargs is None else action.nargs
        for flag in action.option_strings or [action.dest.upper()]:
            yield f"command {command} takes {flag} with {values} values" + (
                ", required" if action.required else ""
            )
            if not any(action.default is unset for unset in (None, False, argparse.SUPPRESS)):
                yield f"command {command} has {flag} {action.default} by default"


def _routes(app):
    description = app.openapi()
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            yield f"route {method.upper()} {path}"
            content = operation.get("requestBody", {}).get("content", {})
            schema = content.get("application/json", {}).get("schema", {})
            if "$ref" in schema:
                schema = description["components"]["schemas"][schema["$ref"].split("/")[-1]]
            yield from (f"route {method.upper()} {path} takes {name}" for name in _fields(schema))
    for route in app.routes:  # Those that the description leaves out.
        yield from (f"route {method} {route.path}" for method in getattr(route, "methods", ()))


def _fields(schema):
    for variant in schema.get("anyOf", [schema]):
        for name, inner in variant.get("properties", {}).items():
            yield name
            yield from (f"{name}.{field}" for field in _fields(inner))


def _metrics(registry):
    for family in registry.collect():
        yield f"metric {family.name} is a {family.type}"
        for sample in family.samples:
            yield from (f"metric {family.name} has the label {label}" for label in sample.labels)
            if edge := sample.labels.get("le"):
                yield f"metric {family.name} has a bucket up to {edge}"


def _chart_values(prefix, schema):
    for name, inner in schema.get("properties", {}).items():
        yield f"chart value {prefix}{name}"
        yield from _chart_values(f"{prefix}{name}.", inner)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(*sorted(describe(load_parts(save_tiny(folder)))), sep="\n")
