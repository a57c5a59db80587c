"""/v1/models, with the fields that each of the two protocols expects."""

from datetime import UTC, datetime

from lazulite.serve.catalog import TASKS, Catalog, Generator
from lazulite.serve.protocols.fields import Json


def listed(catalog: Catalog) -> Json:
    data = [described(catalog, name) for name in catalog.models]
    page = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
    return {"object": "list", "data": data, **page}


def described(catalog: Catalog, name: str) -> Json:
    model = catalog.named(name)
    length = model.engine.context_length if isinstance(model, Generator) else model.max_length
    return {
        "id": name,
        "object": "model",
        "created": catalog.loaded_at,
        "owned_by": "lazulite",
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(catalog.loaded_at, UTC).isoformat(),
        "lifecycle": "active",
        "task": next(task for kind, task in TASKS.items() if isinstance(model, kind)),
        "max_model_len": length,
        "parent": model.base if isinstance(model, Generator) and model.adapter else None,
    }
