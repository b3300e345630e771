"""The families of models. Each module here is named after a `model_type`, and has that family as `FAMILY`."""

import importlib
import pkgutil

from trainer.model.family import Family

_MODEL_TYPES = [module.name for module in pkgutil.iter_modules(__path__)]
FAMILIES: dict[str, Family] = {name: importlib.import_module(f"{__name__}.{name}").FAMILY for name in _MODEL_TYPES}
