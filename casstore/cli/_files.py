"""The commands that import and export files. Each docstring is the command's help text."""

import warnings
from argparse import Namespace
from pathlib import Path

from casstore import Store
from casstore.cli._output import CommandResult, counted, format_size, printable
from casstore.cli._runs import Verb
from casstore.cli._stores import describe_contents, open_existing, summary
from casstore.interop import _read_folder, _read_path, export_file, export_folder


def add_file_commands(verb: Verb) -> None:
    parser = verb("import", import_)
    parser.add_argument("source", metavar="SOURCE", help="a file, a sharded index, or a folder")
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--folder", action="store_true", help="keep every file, byte for byte")
    parser.add_argument("--base", metavar="NAME", help="store only the changes from this value")
    parser.add_argument("--no-overwrite", action="store_true", help="fail if NAME exists")
    parser.add_argument("--compression", choices=["zstd"], help="compress the stored data")

    parser = verb("export", export)
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("file", metavar="FILE", help="a .safetensors or .npz file, or a folder")
    part = parser.add_mutually_exclusive_group()
    part.add_argument("--key", help="export only this top-level key of the value")
    part.add_argument("--folder", action="store_true", help="restore a folder from import --folder")


def import_(options: Namespace) -> CommandResult:
    """store a model's file or folder under a name"""
    # Read the source before opening the store, so that a bad source does not create a store.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RuntimeWarning)
        path = Path(options.source)
        source = _read_folder(path, options.store) if options.folder else _read_path(path)
    if options.base is not None:
        open_existing(options)  # a new store cannot hold the base
    store = Store(options.store, compression=options.compression)
    replaced, overwrite = store.exists(options.name), not options.no_overwrite
    saved = store.save(
        options.name, source.value, meta=source.meta, overwrite=overwrite, base=options.base
    )
    messages = [str(warning.message) for warning in caught]
    line = f"imported {saved.name}: {describe_contents(saved)}, {format_size(saved.nbytes)}"
    lines = [f"{line}, and replaced its earlier value" if replaced else line]
    if source.skipped:
        count = counted(len(source.skipped), "name")
        lines.append(f"skipped {count}, which --folder keeps: {source.list_skipped()}")
    data = {"tensors": len(saved.tensors), "replaced": replaced, "skipped": source.skipped}
    data |= {"warnings": messages}
    return CommandResult(summary(saved) | data, list(map(printable, lines + messages)))


def export(options: Namespace) -> CommandResult:
    """write a value as a safetensors or .npz file, or restore an imported folder"""
    store, path = open_existing(options), Path(options.file)
    if options.folder:
        export_folder(store, options.name, options.file)
        nbytes = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    else:
        key = () if options.key is None else options.key
        export_file(store, options.name, options.file, key=key)
        nbytes = path.stat().st_size
    line = printable(f"exported {options.name} to {options.file}: {format_size(nbytes)}")
    return CommandResult({"name": options.name, "file": options.file, "nbytes": nbytes}, [line])
