"""The commands that import and export files. Each docstring is the command's help text."""

import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from casstore import Store
from casstore._core import Repository
from casstore.cli._output import CommandResult, counted, format_size, printable
from casstore.cli._runs import Verb
from casstore.cli._stores import describe_contents, open_existing, summary
from casstore.interop import _read_folder, _read_path, export_file, export_folder
from casstore.interop._model_export import write_model
from casstore.interop._step_names import parse_key, resolve_name


def add_file_commands(verb: Verb) -> None:
    parser = verb("import", import_)
    parser.add_argument("source", metavar="SOURCE", help="a file, a sharded index, or a folder")
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--folder", action="store_true", help="keep every file, byte for byte")
    parser.add_argument("--base", metavar="NAME", help="store only the changes from this value")
    parser.add_argument("--no-overwrite", action="store_true", help="fail if NAME exists")
    parser.add_argument("--compression", choices=["zstd"], help="compress the stored data")

    parser = verb("export", export)
    parser.add_argument("name", metavar="NAME", help="a name, RUN/latest or RUN/best")
    parser.add_argument("file", metavar="FILE", help="a .safetensors or .npz file, or a folder")
    parser.add_argument("--key", help="export only this part of the value, such as state/model")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--folder", action="store_true", help="restore a folder from import --folder")
    kind.add_argument(
        "--model", action="store_true", help="write a folder for transformers or vLLM"
    )
    model = parser.add_argument_group("options of --model")
    model.add_argument(
        "--config",
        action="append",
        help="a folder, a file or a stored name with the config or tokenizer; may be repeated",
    )
    model.add_argument("--dtype", help="cast floating-point weights, such as to bfloat16")
    model.add_argument("--replace", action="store_true", help="replace the folder if it exists")
    model.add_argument(
        "--no-weights", action="store_true", help="write only the config and tokenizer"
    )
    parser.set_defaults(usage_error=parser.error)


@contextmanager
def _collecting_warnings() -> Iterator[list[str]]:
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RuntimeWarning)
        yield messages
    messages += (str(warning.message) for warning in caught)


def import_(options: Namespace) -> CommandResult:
    """store a model's file or folder under a name"""
    # Read the source before opening the store, so that a bad source does not create a store.
    with _collecting_warnings() as messages:
        path = Path(options.source)
        source = _read_folder(path, options.store) if options.folder else _read_path(path)
    if options.base is not None:
        open_existing(options)  # a new store cannot hold the base
    store = Store(options.store, compression=options.compression)
    replaced, overwrite = store.exists(options.name), not options.no_overwrite
    saved = store.save(
        options.name, source.value, meta=source.meta, overwrite=overwrite, base=options.base
    )
    line = f"imported {saved.name}: {describe_contents(saved)}, {format_size(saved.nbytes)}"
    lines = [f"{line}, and replaced its earlier value" if replaced else line]
    if source.skipped:
        count = counted(len(source.skipped), "name")
        lines.append(f"skipped {count}, which --folder keeps: {source.list_skipped()}")
    data = {"tensors": len(saved.tensors), "replaced": replaced, "skipped": source.skipped}
    data |= {"warnings": messages}
    return CommandResult(summary(saved) | data, list(map(printable, lines + messages)))


def _lacks_tokenizer(folder: Path) -> bool:
    needs_one = (config := folder / "config.json").exists() and b"vocab_size" in config.read_bytes()
    return needs_one and not any(folder.glob("tokenizer*")) and not any(folder.glob("vocab*"))


def export(options: Namespace) -> CommandResult:
    """write a value as a safetensors or .npz file, a model's folder, or an imported folder"""
    if options.folder and options.key is not None:
        options.usage_error("argument --key: not allowed with argument --folder")
    for option in ("config", "dtype", "replace", "no-weights"):
        if getattr(options, option.replace("-", "_")) and not options.model:
            options.usage_error(f"argument --{option}: only allowed with argument --model")
    store, path, key = open_existing(options), Path(options.file), None
    name = resolve_name(store, options.name)
    if options.key is not None:
        key = parse_key(Repository.of(store).snapshot(name, inline=False).node(), options.key)
    with _collecting_warnings() as messages:
        if options.model:
            settings = options.config, options.dtype, options.replace
            write_model(store, name, path, key, *settings, with_weights=not options.no_weights)
        elif options.folder:
            export_folder(store, name, path)
        else:
            export_file(store, name, path, key=key or ())
    if options.model and _lacks_tokenizer(path):
        messages.append("the folder has no tokenizer: give --config a folder that has one")
    files = filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]
    nbytes = sum(file.stat().st_size for file in files)
    lines = [f"exported {name} to {options.file}: {format_size(nbytes)}", *messages]
    data = {"name": name, "file": options.file, "nbytes": nbytes}
    return CommandResult(
        data | ({"warnings": messages} if messages else {}), list(map(printable, lines))
    )
