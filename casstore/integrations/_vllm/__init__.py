"""The vLLM plug-in. Only `plugin` imports vLLM."""
