"""The values of a distributed step that differ between ranks. docs/format.md specifies them."""

from copy import copy

from casstore._core import Branch, Node, Path, parsing, rebuild

RANKS = ".ranks"
"""The top-level key for them. Each value's own key has the value of the lowest rank."""

Differences = dict[Path, dict[int, Node]]


def encode(world_size: int, differences: Differences) -> Branch:
    def entry(path: Path, nodes: dict[int, Node]) -> Branch:
        key, values = Branch("tuple", dict(enumerate(path))), Branch("dict", dict(nodes.items()))
        return Branch("dict", {"key": key, "values": values})

    entries = Branch("dict", {n: entry(*each) for n, each in enumerate(differences.items())})
    return Branch("dict", {"world_size": world_size, "entries": entries})


def _decode(root: Node) -> tuple[int, dict[Path, tuple[Path, Branch]]]:
    """Return the world size, and for each key the path of its entry and its values by rank."""
    if not isinstance(root, Branch) or RANKS not in root.children:
        return 0, {}
    with parsing(f"the key {RANKS!r}"):
        fields = _children(root.children[RANKS])
        entries = {n: _children(each) for n, each in _children(fields["entries"]).items()}
        return int(rebuild(fields["world_size"])), {
            tuple(rebuild(entry["key"])): (
                (RANKS, "entries", number),
                Branch("dict", _children(entry["values"])),
            )
            for number, entry in entries.items()
        }


def _children(node: Node) -> dict[str | int, Node]:
    if not isinstance(node, Branch):
        raise TypeError("a dict is missing")
    return node.children


def view_of(root: Node, rank: int, world_size: int) -> tuple[Node, list[Path], int]:
    """Return a rank's tree, the keys that differ between ranks, and the world size that saved them.

    At another world size, every rank gets the values under their own keys.
    """
    saved_size, entries = _decode(root)
    if saved_size:
        assert isinstance(root, Branch)
        root = Branch(root.kind, {k: v for k, v in root.children.items() if k != RANKS}, root.extra)
    for path, (_, values) in entries.items():
        if saved_size == world_size and rank in values.children:
            root = _replaced(root, path, values.children[rank])
    return root, list(entries), saved_size


def _replaced(node: Node, path: Path, new: Node) -> Node:
    if not path:
        return new
    if not isinstance(node, Branch) or path[0] not in node.children:  # the key has been deleted
        return node
    node = copy(node)
    node.children = node.children | {path[0]: _replaced(node.children[path[0]], path[1:], new)}
    return node


def paths_for(root: Node, keys: list[Path]) -> list[Path]:
    """Return the paths that hold the other ranks' values of these keys."""
    kept = [
        entry
        for path, (entry, _) in _decode(root)[1].items()
        if any(path[: len(key)] == key[: len(path)] for key in keys)
    ]
    return [(RANKS, "world_size"), *kept] if kept else []
