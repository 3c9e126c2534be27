"""The server on Ray Serve: `build_ray_app` makes a deployment with a `Service` in each replica."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from ray import serve

from selfcond.errors import SelfcondError
from selfcond.serve.settings import Settings, key_from_environment

# Ray's default of 5 requests would starve the batch. This limit is far above the queue's length, so a full
# replica answers 429 itself.
MAX_ONGOING = 10_000


class Deployment(BaseModel, extra="forbid"):
    """The arguments of `build_ray_app` that are not fields of `Settings`."""

    model: str
    experts: Path  # Every node must be able to read this folder.
    replicas: int = Field(1, ge=1)
    num_cpus: float = Field(1, ge=0)  # Each replica gets this many CPUs, and torch as many threads.
    num_gpus: float = Field(0, ge=0)
    revision: str | None = None
    device: str | None = None
    dtype: str | None = None
    device_map: str | None = None
    trust_remote_code: bool = False


class Replica:
    def __init__(self, model: str, experts: Path, loading: dict[str, Any], settings: Settings) -> None:
        from selfcond.model.loading import load_model
        from selfcond.serve.service import Service

        settings = replace(settings, api_key=settings.api_key or key_from_environment())
        self.service = Service(*load_model(model, **loading), experts, settings)

    def __serve_build_asgi_app__(self) -> FastAPI:
        from selfcond.serve.app import create_app

        return create_app(self.service)

    def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        if failure := self.service.batcher.failure:
            raise RuntimeError(f"the model has failed: {failure}")

    def __del__(self) -> None:
        if hasattr(self, "service"):
            self.service.close()


def build_ray_app(args: dict[str, Any]) -> serve.Application:
    """Return the Ray Serve application.

    `args` holds the fields of `Deployment` and of `Settings`. `serve run` passes their values as strings.

    Each replica has its own model, batch and metrics. Set SELFCOND_API_KEY where you build the app, or in the
    replicas' environment. Your own proxy must disconnect clients that stop reading.

    Example:
        ray.serve.run(selfcond.build_ray_app({"model": "openai-community/gpt2", "experts": "experts"}))
    """
    own = {field.name for field in fields(Settings)}
    try:
        settings = TypeAdapter(Settings).validate_python({name: args[name] for name in args.keys() & own})
        plan = Deployment(**{name: args[name] for name in args.keys() - own})
    except ValidationError as error:
        first = error.errors()[0]
        raise SelfcondError(f"the deployment's argument {first['loc'][0]}: {first['msg']}") from None
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="selfcond",
        num_replicas=plan.replicas,
        ray_actor_options={"num_cpus": plan.num_cpus, "num_gpus": plan.num_gpus},
        max_ongoing_requests=MAX_ONGOING,
        graceful_shutdown_timeout_s=settings.drain_seconds,
    )
    settings = replace(settings, name=settings.name or plan.model)
    # A replica may start in another folder than this process.
    model = str(local.absolute()) if (local := Path(plan.model).expanduser()).is_dir() else plan.model
    loading = plan.model_dump(include={"revision", "device", "dtype", "device_map", "trust_remote_code"})
    return deployment.bind(model, plan.experts.expanduser().absolute(), loading, settings)


build = build_ray_app  # `serve run selfcond.serve.ray_app:build` uses this name.
