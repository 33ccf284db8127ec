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
from tailrace.errors import InvalidRequestError
from tailrace.frontend.catalog import Catalog


class UnloadAdapterBody(validation.Model):
    lora_name: Annotated[str, AfterValidator(check_name)]
    """The name that requests give as `model`."""


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: Annotated[str, AfterValidator(check_path)]
    """A folder on every node, or a repository on the Hugging Face Hub."""
    load_inplace: bool = False
    """Replace the adapter of this name. Requests under way keep the old one."""
    base_model_name: str | None = None
    """Of several models. By default the first with `enable_lora`."""


def add_model_routes(app: FastAPI, catalog: Catalog) -> None:
    created = int(time.time())

    def model_card(name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": created, "owned_by": "tailrace"}
        if (front_end := catalog.entry_for(name).front_end) is None:
            return card
        adapter = front_end.models.find(name).adapter
        return card | {
            "root": adapter.path if adapter else front_end.checkpoint.engine.model,
            "parent": adapter.parent if adapter else None,
            "max_model_len": front_end.max_model_len,
        }

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        """Each model under each of its names, and then the LoRA adapters."""
        adapters = [name for each in catalog.front_ends for name in each.models.adapters]
        return {"object": "list", "data": list(map(model_card, [*catalog.names, *adapters]))}

    @app.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> dict[str, Any]:
        return model_card(model)


def add_adapter_routes(app: FastAPI, catalog: Catalog) -> None:
    @app.post(
        "/v1/load_lora_adapter",
        response_class=PlainTextResponse,
        openapi_extra=openapi_body(LoadAdapterBody, lora_name="sql", lora_path="/adapters/sql"),
    )
    async def load_lora_adapter(request: Request) -> Response:
        """Checks an adapter's files, and serves it under a name."""
        body = LoadAdapterBody.from_body(await bodies.read(request))
        module = LoRAModule(name=body.lora_name, path=body.lora_path)
        with_lora = [each for each in catalog.front_ends if each.checkpoint.engine.max_loras]
        is_implied = with_lora and not body.base_model_name
        front_end = with_lora[0] if is_implied else catalog.entry_for(body.base_model_name).open()
        others = (entry for entry in catalog.entries if entry.front_end is not front_end)
        if any(entry.serves(module.name) for entry in others):
            raise InvalidRequestError(f"Another model has the name {module.name!r}.", "lora_name")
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
        catalog.entry_for(body.lora_name).open().models.unload(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
