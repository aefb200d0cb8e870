"""Finds a model's weights in a stored value, and gives them the names that a checkpoint uses."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple, TypeGuard

from casstore._core import (
    FORMAT,
    HEADER,
    Branch,
    Node,
    Path,
    Snapshot,
    Tensor,
    is_bytes,
    parse_json,
    tensors_in,
)
from casstore.errors import FormatError, NotFoundError, UnsupportedValueError
from casstore.interop import _indexes, _weights
from casstore.interop._foreign import START_BYTES, describe_placeholder, format_of
from casstore.interop._shared import (
    have_same_content,
    is_array,
    read_bytes,
    refuse_unjoined_shards,
    require_dense,
)

ADAPTER_STEM = "adapter_model"
_DIFFUSERS_STEM = "diffusion_pytorch_model"
_MODEL_KEYS = re.compile(r"(model_?)?state_?dict|model(_state|_weights)?|module|net|weights")
_TRAINING_STATE = re.compile(
    r"optim|^opts?($|_)|sched|scaler|rng|random|^(callbacks|loops|\.ranks)$"
)
_NOT_WEIGHTS = re.compile(r"optimizer(_state(s|_dict)?)?|\.ranks")
# torch.compile, activation checkpointing and FSDP may wrap any submodule.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_BEFORE_HEAD = re.compile(r"(.+?\.)(lm_head|classifier|score|qa_outputs)\.")
_PEFT_NAME = re.compile(r"\.(base_layer|lora_[AB]|modules_to_save)\.")


class Found(NamedTuple):
    path: Path
    """Where the state dict is, or the folder with the weights file."""
    weights: dict[str, Tensor]
    stem: str = "model"
    is_from_file: bool = False


def find(snapshot: Snapshot, key: Path | None) -> Found:
    """Return the weights at `key`, or search for them if it is None."""
    if snapshot.manifest.is_dataset:
        raise UnsupportedValueError(f"{snapshot.name!r} is a dataset, and not a model")
    path, prefix = _split_key(snapshot, key or ())
    if (found := _in_folder(snapshot, path)) is None:
        path = _search(snapshot, ()) if key is None else path
        found = _in_folder(snapshot, path) or Found(path, _flatten(snapshot, path))
    weights = _without_wrappers(snapshot, found.weights)
    if prefix:
        weights = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
        if not weights:
            raise NotFoundError(f"{_place(snapshot, path)} has no key or module {prefix[:-1]!r}")
    elif weights and not _is_from_save_pretrained(snapshot, found):
        weights = _without_outer_modules(snapshot, weights)
    if not weights:
        raise UnsupportedValueError(f"{_place(snapshot, path)} holds no named weights")
    if found.stem != ADAPTER_STEM and (name := next(filter(_PEFT_NAME.search, weights), None)):
        raise UnsupportedValueError(
            f"{_place(snapshot, path)} has PEFT's layers, such as {name!r}, which transformers "
            "would skip: save the state dict of model.merge_and_unload(), or import the folder "
            "that model.save_pretrained() writes with import_folder"
        )
    return found._replace(weights=weights)


def _is_from_save_pretrained(snapshot: Snapshot, found: Found) -> bool:
    """Return whether the names are already those that the model's class expects."""
    folder = snapshot.node(found.path)
    has_config = isinstance(folder, Branch) and "config.json" in folder.children
    return found.is_from_file and (has_config or found.stem == ADAPTER_STEM)


def _place(snapshot: Snapshot, path: Path) -> str:
    return f"{'/'.join(map(str, path))!r} in {snapshot.name!r}" if path else repr(snapshot.name)


def _split_key(snapshot: Snapshot, key: Path) -> tuple[Path, str]:
    """Split a key that goes on into the dotted names of a state dict, to select one module."""
    for depth, segment in enumerate(key):
        node = snapshot.node(key[:depth])
        if _is_state_dict(node) and segment not in node.children:
            return key[:depth], "".join(f"{each}." for each in key[depth:])
    return key, ""


def _is_state_dict(node: Node) -> TypeGuard[Branch]:
    return isinstance(node, Branch) and any(
        isinstance(key, str) and ("." in key or key == "weight") and is_array(child)
        for key, child in node.children.items()
    )


def _search(snapshot: Snapshot, path: Path) -> Path:
    """Return the path of the only state dict or model folder at or below `path`."""
    node = snapshot.node(path)
    if not isinstance(node, Branch) or _is_state_dict(node) or _weights_file(snapshot, path):
        return path
    holders = {
        key: child
        for key, child in node.children.items()
        if isinstance(child, Branch) and not is_array(child)
        if any(tensor.is_array for _, tensor in tensors_in(child))
        if not _TRAINING_STATE.search(str(key).lower())
    }
    named = [key for key in holders if _MODEL_KEYS.fullmatch(str(key).lower())]
    # Beside "model", an entry such as {"lm_head": {"weight": ...}} may be a part of the model.
    layers = [key for key, child in holders.items() if "weight" in child.children]
    if len(choices := list(dict.fromkeys(named + layers) if named else holders)) == 1:
        return _search(snapshot, (*path, choices[0]))
    if not holders and all(map(is_array, node.children.values())):
        return path
    if not holders:
        keys = ", ".join(map(repr, list(node.children)[:8]))
        raise UnsupportedValueError(
            f"found no model's weights in {_place(snapshot, path)}, which has the keys {keys}"
        )
    listed = ", ".join("/".join(map(str, (*path, key))) for key in choices[:8])
    raise UnsupportedValueError(
        f"cannot tell which part of {_place(snapshot, path)} is the model: "
        f"choose with key=, or the command's --key, among {listed}"
    )


def _flatten(snapshot: Snapshot, path: Path) -> dict[str, Tensor]:
    """Return the arrays below `path`, with nested keys joined by dots."""
    weights: dict[str, Tensor] = {}

    def visit(node: Node, names: Path) -> None:
        if is_array(node) and names:
            name = ".".join(map(str, names))
            if weights.setdefault(name, require_dense(name, node)) is not node:
                raise UnsupportedValueError(f"two entries would both be named {name!r}")
        elif isinstance(node, Branch) and not is_array(node):
            refuse_unjoined_shards((*path, *names), node)
            for key, child in node.children.items():
                if names or is_array(child) or not _NOT_WEIGHTS.fullmatch(str(key)):
                    visit(child, (*names, key))

    visit(snapshot.node(path), ())
    return weights


def _without_wrappers(snapshot: Snapshot, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    plain = {_WRAPPERS.sub("", name): node for name, node in weights.items()}
    if len(plain) < len(weights):
        raise UnsupportedValueError(
            f"{snapshot.name!r} has some weights both with and without a prefix such as _orig_mod"
        )
    while plain and all(name.startswith("module.") for name in plain):  # DDP and DataParallel
        plain = {name.removeprefix("module."): node for name, node in plain.items()}
    return plain


def _without_outer_modules(snapshot: Snapshot, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Remove the prefix of a module that only holds the model, as `self.net = model` gives."""
    prefixes = [match[1] for name in weights if (match := _BEFORE_HEAD.match(name))]
    root = snapshot.node()
    if isinstance(root, Branch) and "pytorch-lightning_version" in root.children:
        prefixes.append(next(iter(weights)).partition(".")[0] + ".")
    for prefix in prefixes:
        if all(name.startswith(prefix) for name in weights):
            return {name.removeprefix(prefix): node for name, node in weights.items()}
    return weights


# Folders, as Trainer saves them and `import_folder` imports them


def _weights_file(snapshot: Snapshot, path: Path) -> str | None:
    if not isinstance(folder := snapshot.node(path), Branch):
        return None
    if any(_MODEL_KEYS.fullmatch(str(k)) and _is_state_dict(v) for k, v in folder.children.items()):
        return None  # a plain loop's step, whatever files it has too
    files = {
        key: node
        for key, node in folder.children.items()
        if isinstance(key, str) and "/" not in key
        if is_bytes(node) or {key + HEADER, key + FORMAT} & folder.children.keys()
    }
    label, named = _place(snapshot, path), None
    if is_bytes(config := files.get("config.json")):
        named = _weights.named_by_config(read_bytes(snapshot, config), f"config.json of {label}")
    return named or _weights.choose(label, list(files), has_mlfs=False)


def _in_folder(snapshot: Snapshot, path: Path) -> Found | None:
    """Return the weights of the folder at `path`, or None if that is no model's folder."""
    if _is_state_dict(snapshot.node(path)) or (name := _weights_file(snapshot, path)) is None:
        return None

    def read_shard(file: str) -> dict[str, Tensor]:
        place = (*path, *PurePosixPath(file).parts)
        try:
            node = snapshot.node(place)
        except NotFoundError:
            raise FormatError(f"{label} names the shard {file!r}, which is missing") from None
        if is_bytes(node):
            raise _unparsed_error(snapshot, place, read_bytes(snapshot, node, START_BYTES))
        return _flatten(snapshot, _search(snapshot, place) if file == name else place)

    label = _place(snapshot, (*path, name))
    if _indexes.is_index(name) and is_bytes(index := snapshot.node((*path, name))):
        files = _indexes.weight_map(parse_json(read_bytes(snapshot, index), label), label)
        shards = {file: read_shard(file) for file in dict.fromkeys(files.values())}
        weights = _indexes.join(
            label, files, shards, lambda a, b: have_same_content(snapshot, a, b)
        )
    else:
        weights = read_shard(name)
    stem = next((each for each in (ADAPTER_STEM, _DIFFUSERS_STEM) if name.startswith(each)), None)
    return Found(path, weights, stem or "model", is_from_file=True)


def _unparsed_error(snapshot: Snapshot, path: Path, start: bytes) -> FormatError:
    name = str(path[-1]).lower()
    problem = describe_placeholder(start)
    if problem is None and name.endswith(".safetensors"):
        problem = "damaged, or has a dtype that casstore lacks"
    elif problem is None and (kind := format_of([name])) is not None:
        problem = f"{kind}, whose tensors casstore cannot read: export_folder writes it as it is"
    elif problem is None:
        problem = (
            "stored as plain bytes: import the folder's weights with import_file, and export "
            f"those with config={snapshot.name!r}"
        )
    return FormatError(f"{_place(snapshot, path)} is {problem}")
