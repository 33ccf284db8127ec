"""`/v1/models`, and vLLM's routes that load and unload LoRA adapters."""

import time
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import AfterValidator

from tailrace import validation
from tailrace.api import bodies
from tailrace.api.bodies import openapi_body
from tailrace.config.lora_modules import LoRAModule, check_name, check_path
from tailrace.frontend.core import FrontEnd


class UnloadAdapterBody(validation.Model):
    lora_name: Annotated[str, AfterValidator(check_name)]
    """The name that requests give as `model`."""


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: Annotated[str, AfterValidator(check_path)]
    """A folder on every node, or a repository on the Hugging Face Hub."""
    load_inplace: bool = False
    """Replace the adapter of this name. Requests under way keep the old one."""


def add_model_routes(app: FastAPI, front_end: FrontEnd) -> None:
    models = front_end.models
    created = int(time.time())

    def model_card(name: str) -> dict[str, Any]:
        name, adapter = models.find(name)
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "tailrace",
            "root": adapter.path if adapter else front_end.checkpoint.engine.model,
            "parent": adapter.parent if adapter else None,
            "max_model_len": front_end.max_model_len,
        }

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        """The base model under each of its names, and then the LoRA adapters."""
        names = [*models.base_names, *models.adapters]
        return {"object": "list", "data": [model_card(name) for name in names]}

    @app.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> dict[str, Any]:
        return model_card(model)


def add_adapter_routes(app: FastAPI, front_end: FrontEnd) -> None:
    @app.post(
        "/v1/load_lora_adapter",
        response_class=PlainTextResponse,
        openapi_extra=openapi_body(LoadAdapterBody, lora_name="sql", lora_path="/adapters/sql"),
    )
    async def load_lora_adapter(request: Request) -> Response:
        """Checks an adapter's files, and serves it under a name until the router restarts."""
        body = LoadAdapterBody.from_body(await bodies.read(request))
        module = LoRAModule(name=body.lora_name, path=body.lora_path)
        await front_end.models.load(module, replace=body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @app.post(
        "/v1/unload_lora_adapter",
        response_class=PlainTextResponse,
        openapi_extra=openapi_body(UnloadAdapterBody, lora_name="sql"),
    )
    async def unload_lora_adapter(request: Request) -> Response:
        """Frees the name. Requests under way finish with the adapter."""
        body = UnloadAdapterBody.from_body(await bodies.read(request))
        front_end.models.unload(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
