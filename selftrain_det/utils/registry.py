"""Look-up in fvcore's registries."""

from typing import Any

from fvcore.common.registry import Registry

from selftrain_det.utils.errors import UserError


def get_registered(registry: Registry, key: str, name: str) -> Any:
    """Return the entry `name`, which is the value of the config key `key`."""
    if name not in registry:
        raise UserError(
            f"{key} names {name!r}, which is not registered. Import the module that registers it "
            f"(--import MODULE), or choose from {', '.join(sorted(dict(iter(registry))))}."
        )
    return registry.get(name)
