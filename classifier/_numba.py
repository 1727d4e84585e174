"""The package's numba decorators, and their on-disk cache.

Nothing is compiled with `parallel=True`, since numba's threads do not survive a worker's fork.

Compiling takes longer than most runs do, and much of it goes on reference counting of arrays. So a
`jit_kernel` or `jit_helper` allocates nothing, and its Python caller passes it a workspace.

numba invalidates a cached function only when its own file changes, although the machine code
includes callees and constants from other files. So the cache directory is keyed by a hash of the
whole package. numba's settings are global, so the directory is set on each dispatcher instead.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core import caching

from classifier.cache import acquire_kernel_directory

_CACHE_DIRECTORY = acquire_kernel_directory(numba.__version__)
_COMMON_OPTIONS: dict[str, Any] = {"no_cfunc_wrapper": True, "error_model": "numpy"}
_HELPER_OPTIONS: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True}


class _CacheLocator(caching.InTreeCacheLocator):
    def __init__(self, py_func: Any, py_file: str) -> None:
        super().__init__(py_func, py_file)
        self._cache_path = str(_CACHE_DIRECTORY / py_func.__module__)

    @classmethod
    def from_function(cls, py_func: Any, py_file: str) -> _CacheLocator:
        return cls(py_func, py_file)


class _CacheImplementation(caching.CompileResultCacheImpl):
    _locator_classes = [_CacheLocator]


class _FunctionCache(caching.FunctionCache):
    _impl_class = _CacheImplementation

    def _guard_against_spurious_io_errors(self) -> Any:
        """With a read-only or full cache, each process compiles for itself."""
        return suppress(OSError)


def _create_cached_decorator(**options: Any) -> Any:
    def compile_function(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(nogil=True, **_COMMON_OPTIONS, **options)(function)
        dispatcher._cache = _FunctionCache(function)
        return dispatcher

    return compile_function


jit_kernel = _create_cached_decorator(_nrt=False)
"""Compile a function that allocates no arrays."""
jit_helper: Any = numba.njit(**_COMMON_OPTIONS, **_HELPER_OPTIONS)
"""Compile a function that allocates no arrays and that only compiled code calls."""


def jit_function(fastmath: Any = False) -> Any:
    """Return the decorator for a function that allocates arrays or needs `fastmath` flags."""
    return _create_cached_decorator(fastmath=fastmath)
