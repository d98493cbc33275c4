"""JAX: framework.py checks a call while it is traced, primitive.py transforms it, and xla.py runs its passes."""

from exattn._frameworks.base import require

require("jax", "exattn")
