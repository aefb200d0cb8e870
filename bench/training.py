"""A real fine-tune on the CPU, for series of checkpoints."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bench import models
from bench.tensors import Tensors

WARM_UP_STEPS = 8
_SEQUENCES, _TOKENS = 2, 64
_TEXT = Path(__file__).parent.parent / "docs"


def mid_run_model(*, tiny: bool = False) -> tuple[Any, Any, torch.Tensor]:
    """SmolLM2-135M with fp32 master weights, its tokenizer, and this project's manual as tokens.

    `tiny` takes a small random model of the same kind, no tokenizer, and bytes for tokens.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    torch.manual_seed(0)
    text = "".join(page.read_text() for page in sorted(_TEXT.rglob("*.md")))
    if tiny:
        sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes)
        model, tokenizer = AutoModelForCausalLM.from_config(config), None
        tokens = list(text.encode())
    else:
        model = AutoModelForCausalLM.from_pretrained(models.SMOL_LM, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(models.SMOL_LM)
        tokens = tokenizer(text, verbose=False).input_ids
    for weight in (each.detach() for each in model.parameters()):
        # Published weights are bf16 exactly. In mid-run, the masters' low bits are noise.
        bits = weight.view(torch.int32)
        bits += torch.randint_like(bits, -(1 << 15), 1 << 15) * (weight != 0)
    return model, tokenizer, torch.tensor(tokens)


class FineTune:
    """That model under AdamW, learning that manual."""

    def __init__(self, learning_rate: float, *, tiny: bool = False) -> None:
        self._model, _, tokens = mid_run_model(tiny=tiny)
        self._batches = _batches(tokens)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), learning_rate, fused=True)
        self.train(WARM_UP_STEPS)

    def train(self, steps: int = 1) -> None:
        for _ in range(steps):
            batch = next(self._batches)
            self._model(batch, labels=batch).loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()

    def masters(self) -> Tensors:
        """The live fp32 weights."""
        return {key: weight.detach() for key, weight in self._model.named_parameters()}

    def bf16(self) -> Tensors:
        return {key: weight.bfloat16() for key, weight in self.masters().items()}

    def moments(self) -> Tensors:
        """Adam's live first and second moments."""
        return {
            f"{key}.{moment}": self._optimizer.state[weight][moment]
            for key, weight in self._model.named_parameters()
            for moment in ("exp_avg", "exp_avg_sq")
        }


def _batches(tokens: torch.Tensor) -> Iterator[torch.Tensor]:
    while True:
        starts = torch.randint(len(tokens) - _TOKENS, (_SEQUENCES,))
        yield torch.stack([tokens[start : start + _TOKENS] for start in starts])
