"""The identity of a user's model or encoder object: its class, its version, and a digest of its code and state.

State that the object changes itself during a command, such as a call counter or lazily loaded weights, does not make
it a different model in this process.
"""

import copyreg
import dis
import gc
import hashlib
import io
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import msgspec
import numpy as np

from eyechart.errors import InputError, format_exception

_SCALAR_TYPES = (type(None), bool, int, float, complex, str)
# Handles, whose state differs between processes and says nothing about the model.
_HANDLE_PACKAGES = frozenset(
    (
        *("threading", "_thread", "concurrent", "multiprocessing", "asyncio", "queue", "_queue", "subprocess"),
        *("socket", "ssl", "_io", "tempfile", "sqlite3", "logging", "weakref", "_abc", "tqdm"),
    )
)
# Native types without pickle support, whose state is the objects that they refer to.
_WRAPPER_TYPE_NAMES = frozenset(("mappingproxy", "dict_keys", "dict_values", "dict_items"))
_PROCESS_SPECIFIC_ATTRIBUTES = frozenset(("_original_object_hash",))  # a salted `hash()` in GenerationConfig
_TENSOR_CHUNK_ELEMENTS = 2**24
_OWNER_MARKER = "<owner>"  # a slot that shows that its owner was visited

_Slot = tuple[int, str]  # the id of an object, class, module or closure cell, and the name of one of its variables
# For each slot that a command changed: its digest afterwards, and the one that it stands for.
_side_effects: dict[_Slot, tuple[bytes | None, bytes | None]] = {}


class ObjectIdentity:
    """`fields` keys the object's stored replies or features. Call `record_side_effects` after using the object."""

    def __init__(self, instance: Any) -> None:
        self.name = f"{type(instance).__module__}:{type(instance).__qualname__}"
        self.fields: dict[str, Any] = {"class": self.name, "revision": str(instance.version)}
        self._instance = instance
        self._hasher: _StateHasher | None = None
        try:
            if hasattr(instance, "get_identity"):
                state = msgspec.json.decode(msgspec.json.encode(instance.get_identity(), order="deterministic"))
            else:
                self._hasher = _StateHasher(type(instance).__module__, {})
                state = self._hasher.hash_value(instance).hex()[:32]
        except Exception as error:
            hint = "give it a `get_identity()` that returns, as JSON data, all that can change its output"
            raise InputError(f"{self.name} cannot be identified ({format_exception(error)}); {hint}") from error
        if state is not None:
            self.fields["state"] = state

    def record_side_effects(self) -> None:
        previous, self._hasher = self._hasher, None
        if previous is None:
            return
        current = _StateHasher(type(self._instance).__module__, previous.tensor_digests, previous.slot_digests)
        with suppress(Exception):  # the next command then sees a different model, which is safe
            current.hash_value(self._instance)


class _StateHasher:
    """Hashes an object graph, and the code and globals of the functions in it that are not from a library."""

    def __init__(
        self,
        root_module: str,
        tensor_digests: dict[int, tuple[Any, bytes]],
        initial_digests: Mapping[_Slot, bytes | None] | None = None,
    ) -> None:
        self.tensor_digests = tensor_digests  # weights are read once for each command
        self.slot_digests: dict[_Slot, bytes | None] = {}
        self._root_module = root_module
        self._initial_digests = initial_digests or {}  # from before a command, to record its side effects
        self._visited: dict[int, tuple[Any, bytes]] = {}  # the reference keeps the id from being reused

    def hash_value(self, value: Any) -> bytes:
        if type(value) in _SCALAR_TYPES:
            return ascii(value).encode()
        if id(value) not in self._visited:
            self._visited[id(value)] = (value, b"cycle")
            digest = hashlib.sha256(type(value).__qualname__.encode())
            for part in self._iter_parts(value):
                digest.update(len(part).to_bytes(8) + part)
            self._visited[id(value)] = (value, digest.digest())
        return self._visited[id(value)][1]

    def _iter_parts(self, value: Any) -> Iterator[bytes]:
        torch = sys.modules.get("torch")
        if isinstance(value, bytes | bytearray | memoryview):
            yield bytes(value)
        elif isinstance(value, ModuleType):
            yield value.__name__.encode()
        elif isinstance(value, type | FunctionType):
            yield f"{value.__module__}:{value.__qualname__}".encode()
            yield from self._iter_class(value) if isinstance(value, type) else self._iter_function(value)
        elif isinstance(value, CodeType):
            yield from (value.co_code, self.hash_value(value.co_consts), self.hash_value(value.co_names))
        elif isinstance(value, MethodType):
            yield from map(self.hash_value, (value.__func__, value.__self__))
        elif isinstance(value, property):
            yield self.hash_value(value.fget)
        elif isinstance(value, staticmethod | classmethod):
            yield self.hash_value(value.__func__)
        elif isinstance(value, BuiltinFunctionType):
            yield from (value.__qualname__.encode(), self.hash_value(value.__self__))  # such as `template.format`
        elif isinstance(value, GeneratorType):
            yield from map(self.hash_value, (value.gi_code, value.gi_frame and dict(value.gi_frame.f_locals)))
        elif isinstance(value, weakref.ref):
            yield self.hash_value(value())
        elif isinstance(value, io.StringIO | io.BytesIO):
            yield self.hash_value(None if value.closed else value.getvalue())
        elif isinstance(value, io.IOBase) and getattr(value, "mode", None) in ("r", "rb"):
            yield self.hash_value(getattr(value, "name", None))
        elif torch and isinstance(value, torch.Tensor):
            yield self._hash_tensor(value, torch)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield from (f"{value.dtype} {value.shape}".encode(), hashlib.sha256(value.tobytes()).digest())
        elif type(value).__module__.partition(".")[0] not in _HANDLE_PACKAGES:
            yield from self._iter_instance(value)

    def _iter_instance(self, value: Any) -> Iterator[bytes]:
        if isinstance(value, dict):
            yield from (self.hash_value(item) for pair in list(value.items()) for item in pair)
            if isinstance(value, defaultdict):
                yield self.hash_value(value.default_factory)
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self.hash_value, list(value)))
        elif isinstance(value, list | tuple | deque):
            yield from map(self.hash_value, list(value))
        elif type(value).__name__ in _WRAPPER_TYPE_NAMES or type(value).__module__ == "itertools":
            yield self.hash_value(gc.get_referents(value))
        else:
            yield from self._iter_pickled_state(value)
        if type(value).__module__ != "builtins":
            yield self.hash_value(type(value))
        yield from self._iter_slots(value, getattr(value, "__dict__", {}))

    def _iter_pickled_state(self, value: Any) -> Iterator[bytes]:
        """Yield the state outside `__dict__`, such as slots and native data, which only pickle can see."""
        reduce = copyreg.dispatch_table.get(type(value))  # registered for `re.Pattern`, among others
        try:
            reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:
            return
        if isinstance(reduced, str):  # the name of a global, such as `torch.float16`
            yield reduced.encode()
            return
        arguments = reduced[1]
        state = reduced[2] if len(reduced) > 2 else None
        if isinstance(state, dict) and (attributes := getattr(value, "__dict__", None)):
            # `_iter_slots` hashes the attributes.
            state = {name: item for name, item in state.items() if name not in attributes and item is not attributes}
            state = state or None  # as for an object that has no attributes yet
        yield self.hash_value((arguments, state))

    def _iter_class(self, cls: type) -> Iterator[bytes]:
        for base in cls.__mro__:
            if self._is_user_module(base.__module__):
                members = {name: item for name, item in vars(base).items() if _is_hashed_member(name, item)}
                yield from self._iter_slots(base, members)

    def _iter_function(self, function: FunctionType) -> Iterator[bytes]:
        # A library's decorator or factory holds the user's function or arguments in its closure.
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                yield from self._iter_slots(cell, {"": cell.cell_contents})
        if not self._is_user_module(function.__globals__.get("__name__", "")):
            return
        yield from map(self.hash_value, (function.__code__, function.__defaults__, function.__kwdefaults__))
        for module_name in _iter_imports(function.__code__):
            yield from _iter_module_sources(module_name)
            if package := function.__globals__.get("__package__"):  # the import may be relative
                yield from _iter_module_sources(f"{package}.{module_name}")
        names = set(_iter_names(function.__code__))
        namespaces = [function.__globals__]
        for item in map(function.__globals__.get, sorted(names)):
            if isinstance(item, ModuleType) and self._is_user_module(item.__name__):
                namespaces.append(vars(item))
        for namespace in namespaces:
            variables = {name: namespace[name] for name in names & namespace.keys() if not name.startswith("__")}
            yield from self._iter_slots(namespace, variables)

    def _iter_slots(self, owner: object, variables: Mapping[str, Any]) -> Iterator[bytes]:
        self.slot_digests[id(owner), _OWNER_MARKER] = None
        is_after_command = (id(owner), _OWNER_MARKER) in self._initial_digests
        for name in sorted(variables.keys() - _PROCESS_SPECIFIC_ATTRIBUTES, key=str):
            slot = (id(owner), name)
            digest: bytes | None = self.hash_value(variables[name])
            if is_after_command and digest != self._initial_digests.get(slot):
                _side_effects[slot] = (digest, self._initial_digests.get(slot))
            if slot in _side_effects and _side_effects[slot][0] == digest:
                digest = _side_effects[slot][1]
            self.slot_digests[slot] = digest
            if digest is not None:
                yield from (str(name).encode(), digest)

    def _hash_tensor(self, tensor: Any, torch: Any) -> bytes:
        if id(tensor) not in self.tensor_digests:
            digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
            if not tensor.is_meta:
                dense_tensor = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
                for chunk in dense_tensor.reshape(-1).split(_TENSOR_CHUNK_ELEMENTS):
                    digest.update(chunk.cpu().contiguous().view(torch.uint8).numpy())
            self.tensor_digests[id(tensor)] = (tensor, digest.digest())
        return self.tensor_digests[id(tensor)][1]

    def _is_user_module(self, name: str) -> bool:
        package = name.partition(".")[0]
        if package in sys.stdlib_module_names or package == "eyechart":
            return False
        path = getattr(sys.modules.get(name), "__file__", None) or ""
        return name == self._root_module or not _is_library_path(path)


def _is_library_path(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


def _iter_imports(code: CodeType) -> Iterator[str]:
    """Yield the names of the modules that `code` and the functions inside it may import when they are called."""
    module_name = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            module_name = instruction.argval
            yield module_name
        elif instruction.opname == "IMPORT_FROM":
            yield f"{module_name}.{instruction.argval}".removeprefix(".")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_imports(constant)


def _iter_module_sources(module_name: str) -> Iterator[bytes]:
    """Yield the source of a user's module and of its parent packages, without importing them."""
    parts = module_name.split(".")
    if parts[0] in sys.stdlib_module_names or parts[0] == "eyechart":
        return
    directories = sys.path
    for part in parts:
        spec = PathFinder.find_spec(part, directories)
        if spec is None or _is_library_path(spec.origin or ""):
            return
        if spec.origin and spec.origin.endswith(".py") and Path(spec.origin).is_file():
            yield Path(spec.origin).read_bytes()
        directories = list(spec.submodule_search_locations or ())


def _is_hashed_member(name: str, member: object) -> bool:
    """Exclude a class's metadata, which contains line numbers and, in Pydantic, memory addresses."""
    return not name.startswith("__") or (callable(member) and not name.startswith(("__pydantic", "__annotate")))


def _iter_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that `code` and the functions inside it use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)
