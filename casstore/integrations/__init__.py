"""Integrations with other libraries. Each module imports only the library that it supports."""

__all__: list[str] = []
