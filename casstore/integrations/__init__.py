"""casstore inside other libraries. Each module imports the one library that it serves."""
