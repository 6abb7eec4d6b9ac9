"""Runs a function on slices of its input, and joins the results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import wraps
from inspect import Parameter
from typing import Any, ParamSpec, TypeVar

from oxcart import _checks, _core, _signatures
from oxcart._batching.chunk_results import ChunkResults, is_array, moved
from oxcart._batching.conversion import is_sparse, library_of
from oxcart._batching.copies import split
from oxcart._batching.padding import Padded
from oxcart._checks import Device
from oxcart._errors import BatchError
from oxcart._optional import imported_torch, is_tensor
from oxcart._trees.containers import BatchSize, Each

P = ParamSpec("P")
R = TypeVar("R")
_Key = str | int


def chunked(
    fn: Callable[P, R],
    chunk_size: int,
    *,
    dim: int = 0,
    out_device: Device | None = None,
    static: Iterable[str | int] | str | int = (),
) -> Callable[P, R]:
    """`fn`, run on slices of `chunk_size` rows of every array that has `dim`, and of every Each.

    Its results, which may be any trees, are joined along `dim`, on `out_device` if that is given.
    A chunk that returns None is skipped. Other objects, and the arguments that `static` names or
    numbers, are passed whole. `chunk_size <= 0` means one call.
    """
    _checks.function("fn", fn)
    size = _checks.integer("chunk_size", chunk_size, -(2**63))
    dim = _checks.dim("dim", dim)
    device = None if out_device is None else _checks.device(out_device, "out_device")
    whole, declared = _by_name_and_position(fn, static)

    @wraps(fn, updated=())  # The attributes of a module are not the function's to take.
    def run(*args: Any, **kwargs: Any) -> Any:
        given: dict[_Key, Any] = dict([*enumerate(args), *kwargs.items()])
        inputs = [_Input(key, given[key], dim) for key in given if size > 0 and key not in whole]
        # An optional argument may be left out. A misspelt one would be among these, and be sliced.
        if any(each.rows and each.key not in declared for each in inputs):
            for key in whole.difference(declared, given):
                raise ValueError(
                    f"static names {key!r}, but the call's arguments are {list(given)}"
                )
        rows = _common_rows(inputs, dim)
        if rows <= max(size, 0):
            return _moved(fn(*args, **kwargs), device)

        output = ChunkResults(rows, dim, device)
        slices = {each.key: each.slices(size) for each in inputs if each.rows}
        for start in range(0, rows, size):
            given.update({key: next(chunks) for key, chunks in slices.items()})
            positional: Any = [given[position] for position in range(len(args))]
            output.add(
                fn(*positional, **{name: given[name] for name in kwargs}), min(size, rows - start)
            )
        return output.finish()

    return run


def _by_name_and_position(fn: Callable[..., Any], static: Any) -> tuple[set[_Key], set[_Key]]:
    """The keys of the static arguments, however they are passed, and those of all parameters.

    Only a call can tell whether a key that goes to `*args` or `**kwargs` is misspelt.
    """
    keys = {
        key if isinstance(key, str) else _checks.integer("a position in static", key, 0)
        for key in _checks.several(static)
    }
    torch = imported_torch()
    target = fn.forward if torch and isinstance(fn, torch.nn.Module) else fn
    try:
        parameters = list(_signatures.signature(target).parameters.values())
    except ValueError:  # Most built-in functions have no signature.
        return keys, set()
    names = [parameter.name for parameter in parameters]
    declared: set[_Key] = set()
    for position, parameter in enumerate(parameters):
        if parameter.kind < parameter.VAR_POSITIONAL:
            declared |= {position, parameter.name}
            if keys & {position, parameter.name}:
                keys |= {position, parameter.name}
        elif parameter.kind == parameter.KEYWORD_ONLY:
            declared.add(parameter.name)
    kinds = {parameter.kind for parameter in parameters}
    for key in keys - declared:
        if (
            Parameter.VAR_KEYWORD if isinstance(key, str) else Parameter.VAR_POSITIONAL
        ) not in kinds:
            raise ValueError(f"static names {key!r}, but the function's parameters are {names}")
    return keys, declared


def _rows(leaf: Any, dim: int) -> int | None:
    """None for a leaf that is not sliced."""
    if is_tensor(leaf) and leaf.is_nested:
        raise BatchError("a nested tensor cannot be cut into chunks; pad it, or make it static")
    if isinstance(leaf, Each):
        return len(leaf)
    if isinstance(leaf, Padded):
        leaf = leaf.data
    shape: Sequence[int] = leaf if isinstance(leaf, BatchSize) else ()
    if is_array(leaf):
        shape = leaf.shape
    return shape[dim] if -len(shape) <= dim < len(shape) else None


def _split_sparse(tensor: Any, spans: list[tuple[int, int]], dim: int) -> Iterator[object]:
    """The parts keep the tensor's layout."""
    torch, coo = library_of(tensor), tensor.to_sparse()
    has_blocks = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
    block = tensor.values().shape[1:3] if has_blocks else None
    for start, count in spans:
        part = coo.index_select(dim, torch.arange(start, start + count, device=tensor.device))
        yield part if tensor.is_sparse else part.to_sparse(layout=tensor.layout, blocksize=block)


class _Input:
    """One argument, and which of its leaves are sliced."""

    def __init__(self, key: _Key, tree: object, dim: int) -> None:
        self.key, self.dim = key, dim
        self.structure, self.leaves = _core.take_apart(tree, False)
        counts = enumerate(_rows(leaf, dim) for leaf in self.leaves)
        self.rows = {index: rows for index, rows in counts if rows is not None}

    def path(self, leaf: int) -> str:
        return f"{self.key}.{self.structure.paths()[leaf]}".removesuffix(".")

    def slices(self, size: int) -> Iterator[object]:
        leaves = list(self.leaves)
        splits = (self._split(leaves[index], rows, size) for index, rows in self.rows.items())
        for parts in zip(*splits, strict=True):
            for index, part in zip(self.rows, parts, strict=True):
                leaves[index] = part
            yield self.structure.build(leaves)

    def _split(self, leaf: Any, rows: int, size: int) -> Iterable[object]:
        spans = [(start, min(size, rows - start)) for start in range(0, rows, size)]
        if isinstance(leaf, Each):
            return [Each(leaf[start : start + count]) for start, count in spans]
        if isinstance(leaf, BatchSize):
            return [leaf.resized(self.dim, count) for _, count in spans]
        counts = [count for _, count in spans]
        if isinstance(leaf, Padded):
            if self.dim % leaf.data.ndim != leaf.batch_dim:
                raise BatchError(f"a Padded can be cut only on its batch dim, {leaf.batch_dim}")
            data, mask = (split(part, counts, leaf.batch_dim) for part in (leaf.data, leaf.mask))
            pieces = zip(data, mask, split(leaf.sizes, counts, 0), strict=True)
            return [replace(leaf, data=d, mask=m, sizes=s) for d, m, s in pieces]
        if is_sparse(leaf):
            return _split_sparse(leaf, spans, self.dim)
        return split(leaf, counts, self.dim)


def _common_rows(inputs: list[_Input], dim: int) -> int:
    found = [(rows, each, leaf) for each in inputs for leaf, rows in each.rows.items()]
    if not found and any(_rows(leaf, 0) for each in inputs for leaf in each.leaves):
        raise BatchError(f"none of the call's arrays has a dim {dim} to be cut along")
    for rows, each, leaf in found:
        first_rows, first, first_leaf = found[0]
        if rows != first_rows:
            raise BatchError(
                f"{each.path(leaf)!r} has {rows} rows on dim {dim}, but {first.path(first_leaf)!r} "
                f"has {first_rows}. Name an argument in `static` to pass it whole"
            )
    return found[0][0] if found else 0


def _moved(tree: object, device: Device | None) -> object:
    if device is None:
        return tree
    structure, leaves = _core.take_apart(tree, False)
    return structure.build([moved(leaf, device) for leaf in leaves])
