"""An import hook that applies the tables in `moved`. It imports nothing until a program asks for it."""

import functools
import importlib
import importlib.abc
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from trainer.compat.moved import ARGUMENTS, MEMBERS, MODULES, NAMES

# The modules of today that have lost a name, a member, an argument or a submodule.
_CHANGED = {name.partition(":")[0] for name in (*NAMES, *MEMBERS, *ARGUMENTS)}
_CHANGED |= {name.rpartition(".")[0] for name in MODULES}
_replaced: dict[tuple[ModuleType, str], list[Any]] = {}  # What each assignment through an old name has replaced.


def install(package: str) -> None:
    """Installs the import hook, and forwards the old names of a top-level package."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    sys.modules[package].__class__ = _Forwarding


class _Forwarding(ModuleType):
    """A module whose old names lead to their new places. Assigning to one changes it there, as a patch expects."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [known for known in dir(self) if not known.startswith("_")]
        if place := _place(self, name):
            return getattr(*place)
        if f"{self.__name__}.{name}" in MODULES:
            return importlib.import_module(f"{self.__name__}.{name}")
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if not (place := _place(self, name)):
            return super().__setattr__(name, value)
        if hasattr(*place):
            _replaced.setdefault(place, []).append(getattr(*place))
        setattr(*place, value)

    def __delattr__(self, name: str) -> None:
        """Undoes the last assignment. Patch tools end a patch by deleting a name that is not in the module's dict."""
        if not (place := _place(self, name)):
            return super().__delattr__(name)
        setattr(*place, _replaced[place].pop()) if _replaced.get(place) else delattr(*place)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the module by its name. Ray's cloudpickle does that by itself only for a plain module."""
        return importlib.import_module, (self.__name__,)

    def __dir__(self) -> list[str]:
        home = sys.modules[MODULES.get(self.__name__, self.__name__)]
        return sorted({*vars(home), *(old.partition(":")[2] for old in NAMES if old.startswith(f"{self.__name__}:"))})


def _place(module: ModuleType, name: str) -> tuple[ModuleType, str] | None:
    """Returns the module and the name that an old name has now, or None if it has not moved."""
    if name.startswith("__"):
        return None
    if new := NAMES.get(f"{module.__name__}:{name}"):
        home, _, name = new.partition(":")
        return importlib.import_module(home), name
    return (importlib.import_module(MODULES[module.__name__]), name) if module.__name__ in MODULES else None


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, _MovedLoader())
        if name in _CHANGED and path and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _ChangedLoader(name, spec.origin)
            return spec
        return None


class _MovedLoader(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        importlib.import_module(MODULES[module.__name__])
        module.__class__ = _Forwarding


class _ChangedLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for name, renames in ARGUMENTS.items():
            if name.startswith(f"{module.__name__}:"):
                *owners, function = name.partition(":")[2].split(".")
                owner = functools.reduce(getattr, owners, module)
                setattr(owner, function, _with_old_arguments(getattr(owner, function), renames))
        for name, renames in MEMBERS.items():
            if name.startswith(f"{module.__name__}:"):
                _add_old_members(getattr(module, name.partition(":")[2]), renames)
        module.__class__ = _Forwarding


def _with_old_arguments(function: Callable[..., Any], renames: Mapping[str, str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        old = {new: options.pop(name) for name, new in renames.items() if name in options}
        return function(*arguments, **options | old)

    # A program that inspects the function finds the names that were released.
    released, signature = {new: old for old, new in renames.items()}, inspect.signature(function)
    parameters = [each.replace(name=released.get(name, name)) for name, each in signature.parameters.items()]
    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return call


def _add_old_members(owner: Any, renames: Mapping[str, str]) -> None:
    methods = {old: new for old, new in renames.items() if inspect.isfunction(vars(owner).get(new))}
    for old, new in renames.items():
        if old not in methods:
            setattr(owner, old, pkgutil.resolve_name(new) if ":" in new else _attribute_alias(new))

    def pair_methods(cls: Any) -> None:
        """Gives a method both of its names, so that a subclass or its mixin may override either."""
        for old, new in methods.items():
            home = next(base for base in cls.__mro__ if vars(base).keys() & {old, new})
            if home is cls or not issubclass(home, owner):
                method = vars(home).get(new) or vars(home)[old]
                setattr(cls, old, method)
                setattr(cls, new, method)

    def init_subclass(cls: Any, **options: Any) -> None:
        super(owner, cls).__init_subclass__(**options)
        pair_methods(cls)

    pair_methods(owner)
    owner.__init_subclass__ = classmethod(init_subclass)


def _attribute_alias(new: str) -> property:
    return property(lambda self: getattr(self, new), lambda self, value: setattr(self, new, value))
