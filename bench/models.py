"""Real models, from the Hugging Face hub."""

from pathlib import Path

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "openai-community/gpt2"
SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch(model: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, "model.safetensors"))
