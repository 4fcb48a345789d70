"""Statevector simulation sharded across ranks."""
