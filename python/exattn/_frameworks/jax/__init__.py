"""JAX: framework.py checks a call while it is traced, and xla.py makes operations of both passes."""

from exattn._frameworks.base import require

require("jax", "exattn")
