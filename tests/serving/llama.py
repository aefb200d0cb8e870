"""A small Llama, and steps like those of reinforcement learning."""

import torch

from casstore.checkpoints import Checkpoints
from tests.storage.places import spoil

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 128,
    "vocab_size": 2000,
    "tie_word_embeddings": False,
}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LAYER = {
    "self_attn.q_proj": (256, 256),
    "self_attn.k_proj": (256, 256),
    "self_attn.v_proj": (256, 256),
    "self_attn.o_proj": (256, 256),
    "mlp.gate_proj": (1024, 256),
    "mlp.up_proj": (1024, 256),
    "mlp.down_proj": (256, 1024),
    "input_layernorm": (256,),
    "post_attention_layernorm": (256,),
}
SHAPES = {
    EMBEDDING: (2000, 256),
    **{f"model.layers.{n}.{part}.weight": shape for n in range(2) for part, shape in LAYER.items()},
    "model.norm.weight": (256,),
    HEAD: (2000, 256),
}
NBYTES = sum(2 * torch.Size(shape).numel() for shape in SHAPES.values())


def steps(count):
    """bf16 copies of fp32 weights that move by about 1e-6 a step, which changes 1% of them."""
    random = torch.Generator().manual_seed(0)
    masters = {name: 0.1 * torch.randn(shape, generator=random) for name, shape in SHAPES.items()}
    for _ in range(count):
        yield {name: tensor.bfloat16() for name, tensor in masters.items()}
        for tensor in masters.values():
            tensor += 1e-6 * torch.randn(tensor.shape, generator=random)


def save_run(store, weights):
    """Save `run/0` and on with patches, beside optimizer state that a server has no use for."""
    with Checkpoints(store, "run", deltas=True) as run:
        for step, each in enumerate(weights):
            run.save(step, {"model": each, "optimizer": {"moments": torch.randn(100_000)}})


def save_damaged_step(store, place, weights, step):
    """Save a step after a run's last, in which only the patch of the last weight is damaged."""
    name = store.save(f"run/{step}", {"model": weights}, base=f"run/{step - 1}").name
    before = set(place.paths("chunks"))
    store.save(name, {"model": weights | {HEAD: -weights[HEAD]}}, base=name)
    for path in set(place.paths("chunks")) - before:
        spoil(place, path)
