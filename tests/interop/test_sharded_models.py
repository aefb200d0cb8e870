"""Steps that two ranks saved, exported in one process and loaded with transformers."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

from casstore.checkpoints import Checkpoints
from casstore.interop import export_model
from tests.distributed import ranks
from tests.helpers import assert_same

TENSOR_PARALLEL = {
    "mlp.gate_proj": ColwiseParallel(),
    "mlp.up_proj": ColwiseParallel(),
    "mlp.down_proj": RowwiseParallel(),
}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=301, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    )


def save_steps(store):
    fsdp, parallel = fully_shard(llama()), llama()
    parallelize_module(parallel.model.layers[0], init_device_mesh("cpu", (2,)), TENSOR_PARALLEL)
    for name, model, axis in (("fsdp", fsdp, 0), ("parallel", parallel, 1)):
        assert model.model.layers[0].mlp.down_proj.weight.placements == (Shard(axis),)
        state = {"policy": model, "optimizer": torch.optim.Adam(model.parameters())}
        with Checkpoints(store, name, distributed=True) as run:
            run.save(1, state | {"seen": torch.tensor(dist.get_rank())})
    if dist.get_rank() == 0:
        export_model(store, "fsdp/1", f"{store.location}-served", config=fsdp)


def test_fsdp_and_tensor_parallelism(store, tmp_path):
    ranks.run(2, save_steps, store)
    model = llama()
    export_model(store, "parallel/latest", tmp_path / "parallel", config=model, dtype="bfloat16")
    for folder, dtype in (("store-served", torch.float32), ("parallel", torch.bfloat16)):
        loaded, problems = LlamaForCausalLM.from_pretrained(
            tmp_path / folder, output_loading_info=True
        )
        assert not any(problems.values())
        assert loaded.config.architectures == ["LlamaForCausalLM"]
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
        assert_same(dict(loaded.state_dict()), dict(model.to(dtype).state_dict()))
