"""The numba decorators and the array type of this package."""

from typing import Any

from numpy.typing import NDArray

from classifier._numba import jit_function

Array = NDArray[Any]

kernel = jit_function(fastmath=True)
ordered_kernel = jit_function(fastmath={"contract"})
"""Adds in source order, whereas `kernel` may reassociate a sum to vectorize it."""
