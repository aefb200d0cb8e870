"""casstore inside other libraries. Each module imports the one library that it serves."""

__all__: list[str] = []
