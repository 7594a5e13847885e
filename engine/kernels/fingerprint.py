"""A digest of everything that goes into an entry point's machine code.

It follows the names that the function uses, to kernels, structs and constants in any module, and takes
their present values. So no list of files can go stale, and an edit to other code compiles nothing.
"""

import ctypes
import dis
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np

from engine.kernels import target

# The language gives operators and fields their meaning, and no kernel names the functions that do so.
_LANGUAGE = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))
_PLAIN = {int, float, str, type(None)}
_LOAD_GLOBAL = re.compile(re.escape(bytes([dis.opmap["LOAD_GLOBAL"]])))


def fingerprint(function: Callable[..., Any]) -> str:
    tools = (
        sys.implementation.cache_tag,
        getattr(sys, "abiflags", ""),
        numba.__version__,
        llvmlite.__version__,
    )
    walk = _Walk(function.__module__.partition(".")[0])
    walk.add((function, tools, target.current(), numba.config.OPT, numba.config.BOUNDSCHECK))
    digest = _LANGUAGE.copy()
    digest.update(repr(walk.found).encode())
    return digest.hexdigest()[:32]


class _Walk:
    """Collects plain values whose `repr` is the same in every process."""

    def __init__(self, package: str) -> None:
        self.found: list[Any] = []
        self._own_packages = {package, __name__.partition(".")[0]}
        self._numbers: dict[Any, int] = {}

    def add(self, value: Any) -> None:
        if type(value) in _PLAIN:
            self.found.append(value)
        elif isinstance(value, (FunctionType, type)):
            self._add_definition(value)
        elif isinstance(value, (tuple, list)):
            self.found.append(len(value))
            for each in value:
                self.add(each)
        elif isinstance(value, dict):
            self.add(list(value.items()))
        elif isinstance(value, (set, frozenset)):
            self.add(sorted(value, key=repr))
        elif isinstance(value, CodeType):
            self.found.append((value.co_code, value.co_names, value.co_exceptiontable))
            self.add(value.co_consts)
        elif isinstance(value, np.ndarray):
            self.found.append((value.dtype, value.shape, value.tobytes()))
        elif isinstance(value, ModuleType):
            self.found.append(value.__name__)
        elif isinstance(value, numba.types.Type):
            self.add((value.name, getattr(value, "element", None), getattr(value, "layout", None)))
        elif hasattr(value, "__wrapped__"):
            self.add(inspect.unwrap(value))
        else:
            self.found.append(value)

    def _add_definition(self, definition: FunctionType | type) -> None:
        if definition in self._numbers:
            self.found.append(self._numbers[definition])
            return
        self._numbers[definition] = len(self._numbers)
        self.found.append((definition.__module__, definition.__qualname__))
        if definition.__module__.partition(".")[0] not in self._own_packages:
            return
        if isinstance(definition, type):
            self._add_class(definition)
        else:
            cells = [cell.cell_contents for cell in definition.__closure__ or ()]
            extras = definition.__defaults__, definition.__kwdefaults__, *cells, *vars(definition).values()
            self.add((definition.__code__, *definition.__annotations__.values(), *extras))
            self._add_globals(definition.__code__, definition.__globals__)

    def _add_class(self, kind: type) -> None:
        # The methods of a struct or an exception are for Python alone.
        wanted = (int, float, str, tuple) + (
            () if issubclass(kind, (ctypes.Structure, Exception)) else (FunctionType,)
        )
        members = {name: value for name, value in vars(kind).items() if isinstance(value, wanted)}
        members.pop("__firstlineno__", None)
        self.add((kind.__bases__, inspect.get_annotations(kind), getattr(kind, "numba_type", None), members))

    def _add_globals(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self._add_named(namespace, _globals_of(code), code.co_names)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._add_globals(constant, namespace)

    def _add_named(self, namespace: dict[str, Any], names: Iterable[str], attributes: Sequence[str]) -> None:
        for name in names:
            if name in namespace:
                self.add(value := namespace[name])
                if isinstance(value, ModuleType):
                    others = [other for other in attributes if other != name]
                    self._add_named(vars(value), others, others)


def _globals_of(code: CodeType) -> Iterable[str]:
    """Its names, less those that are only attributes. `dis` would slow every start."""
    if len(code.co_names) > 128:  # their numbers no longer fit in one instruction
        return code.co_names
    opcodes, arguments = code.co_code[::2], code.co_code[1::2]
    return {code.co_names[arguments[load.start()] >> 1]: None for load in _LOAD_GLOBAL.finditer(opcodes)}
