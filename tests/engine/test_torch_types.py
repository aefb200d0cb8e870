"""The types that `torch.load(weights_only=True)` supports, other than dense tensors."""

import dataclasses
import io

import pytest
import torch

from casstore import CorruptError, MismatchError, UnsupportedValueError, register
from casstore.datasets import Dataset, save_dataset
from tests.engine.test_types import forgetting_classes  # noqa: F401
from tests.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")


def dense(seed):
    return torch.randn(64, 64, generator=torch.Generator().manual_seed(seed)).relu()


def by_torchao(config, seed):
    from torchao import quantization

    layer = torch.nn.Linear(64, 64)
    layer.weight.data = dense(seed)
    quantization.quantize_(layer, getattr(quantization, config)())
    return layer.state_dict()["weight"]


def per_channel(seed, dtype=torch.qint8, zeros=torch.int64):
    scales = dense(seed)[0] + 0.01
    return torch.quantize_per_channel(dense(seed), scales, torch.ones(64, dtype=zeros), 1, dtype)


def with_attribute(seed):
    parameter = torch.nn.Parameter(dense(seed))
    parameter.spacing = (seed, torch.ones(2))
    return parameter


SPECIAL = {
    "coo": lambda seed: dense(seed).to_sparse(),
    "uncoalesced": lambda seed: torch.sparse_coo_tensor([[1, 1]], dense(seed)[:2], (5, 64)),
    "parameter": lambda seed: torch.nn.Parameter(dense(seed).to_sparse()),
    "csr": lambda seed: dense(seed).to_sparse_csr(),
    "csc": lambda seed: dense(seed).to_sparse_csc(),
    "bsr": lambda seed: dense(seed).to_sparse_bsr((2, 2)),
    "per tensor": lambda seed: torch.quantize_per_tensor(dense(seed), seed / 9, 3, torch.quint8).T,
    "qint32": lambda seed: torch.quantize_per_tensor(dense(seed), seed / 9, 3, torch.qint32),
    "per channel": per_channel,
    "float zero points": lambda seed: per_channel(seed, torch.quint8, torch.float32),
    "attribute": with_attribute,
    "int8": lambda seed: by_torchao("Int8DynamicActivationInt8WeightConfig", seed),
    "float8": lambda seed: by_torchao("Float8WeightOnlyConfig", seed),
    "intx": lambda seed: by_torchao("IntxWeightOnlyConfig", seed),
}
NOT_COPIED_BY_TORCH = {
    "quint4x2": lambda: torch.quantize_per_tensor(dense(0)[:5, :7].clone(), 0.2, 1, torch.quint4x2),
    "nested": lambda: torch.nested.nested_tensor([dense(0)[:2], dense(1)[:3]]),
    "jagged": lambda: torch.nested.nested_tensor([dense(0)[:2], dense(1)], layout=torch.jagged),
    "no entries": lambda: torch.zeros(3).to_sparse(),
}


def parts_of(tensor):
    if tensor.is_nested:
        return list(tensor.unbind())
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        return [tensor.shape, repr(context), *(getattr(tensor, name) for name in names)]
    if tensor.is_quantized:
        return [tensor.qscheme(), tensor.int_repr(), tensor.dequantize()]
    return [tensor.is_sparse and tensor.is_coalesced(), tensor.detach().to_dense(), vars(tensor)]


def assert_same_tensor(found, expected):
    found, expected = (
        [type(each), each.dtype, each.layout, each.requires_grad, parts_of(each)]
        for each in (found, expected)
    )
    assert found[:4] == expected[:4]
    assert_same(found[4], expected[4])


@pytest.mark.parametrize("kind", SPECIAL)
def test_each_kind_comes_back_and_fills_a_template(store, small_chunks, kind):
    torch.save(tensor := SPECIAL[kind](1), stream := io.BytesIO())
    expected = torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
    store.save_in_background("v", {"t": tensor}).result()
    into = {"t": SPECIAL[kind](2)}
    for options in ({}, {"framework": "numpy"}, {"mmap": True}, {"like": into}, {"into": into}):
        assert_same_tensor(store.load("v", **options)["t"], expected)
    assert_same_tensor(into["t"], expected)
    save_dataset(store, "d", [tensor])
    assert_same_tensor(Dataset(store, "d")[0], expected)


@pytest.mark.parametrize("kind", NOT_COPIED_BY_TORCH)
def test_packed_and_nested_tensors(store, kind):
    store.save("v", tensor := NOT_COPIED_BY_TORCH[kind]())
    assert_same_tensor(store.load("v"), tensor)


def test_quantized_models_give_the_same_results(store):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def models(seed):
        torch.manual_seed(seed)
        layers = [torch.nn.Sequential(torch.nn.Linear(64, 64)) for _ in range(2)]
        quantize_(layers[0], Int8WeightOnlyConfig())
        return torch.nn.Sequential(layers[0], torch.ao.quantization.quantize_dynamic(layers[1]))

    store.save("v", models(0).state_dict(keep_vars=True))
    state = store.load("v")
    assert isinstance(state["0.0.weight"], torch.nn.Parameter)
    (model := models(1)).load_state_dict(state)
    assert torch.equal(model(dense(2)), models(0)(dense(2)))


def test_constants_storages_and_scalars_in_meta(store):
    constants = [torch.bfloat16, torch.device("cuda:1"), torch.sparse_csr, torch.per_tensor_affine]
    meta = {"loss": dense(0).requires_grad_().sum().bfloat16(), "version": torch.__version__}
    store.save("v", [constants, torch.arange(3, dtype=torch.uint8).untyped_storage()], meta=meta)
    assert store.load("v")[0] == constants and store.load("v")[1].tolist() == [0, 1, 2]
    assert_same(store.info("v").meta, meta)


def test_a_template_of_another_kind_or_shape_is_a_mismatch(store):
    store.save("v", dense(0).to_sparse())
    for template, message in (
        (dense(0), "is an array, but a torch.sparse is stored"),
        (per_channel(0), "is a torch.quantized, but a torch.sparse is stored"),
        (torch.eye(3).to_sparse(), r"is float32\[3, 3\], but float32\[64, 64\] is stored"),
    ):
        with pytest.raises(MismatchError, match=message):
            store.load("v", into=template)


def test_sparse_indices_out_of_bounds_are_not_handed_to_torch(store):
    store.save("v", torch.sparse_coo_tensor([[9]], [1.0], (3,), check_invariants=False))
    with pytest.raises(CorruptError, match="torch.sparse is malformed"):
        store.load("v")


@dataclasses.dataclass
class Scale:
    factor: float


class Scaled(torch.Tensor):
    @staticmethod
    def __new__(cls, inner, scale):
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape)
        tensor.inner, tensor.scale = inner, scale
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError

    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @staticmethod
    def __tensor_unflatten__(tensors, scale, *_):
        return Scaled(tensors["inner"], scale)


class Tagged(torch.Tensor):
    pass


def test_a_subclass_and_the_classes_in_it_must_be_registered(store):
    tensor, tagged = Scaled(dense(0), Scale(0.5)), dense(1).as_subclass(Tagged)
    tagged.tag = "a"
    for cls in (Scaled, Scale, Tagged):
        with pytest.raises(UnsupportedValueError, match=f"(?s){cls.__name__}.*casstore.register"):
            store.save("v", [tensor, tagged])
        register(cls)
    store.save("v", [tensor, tagged])
    found, found_tagged = store.load("v")
    assert_same_tensor(found, tensor)
    assert (type(found_tagged), found_tagged.tag) == (Tagged, "a")
    assert torch.equal(found_tagged, dense(1))
