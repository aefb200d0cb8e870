"""Resolves `RUN/latest`, `RUN/best`, and keys that are written as text."""

from typing import Any

from casstore import Store
from casstore._core import Branch, Node, Path, check_name
from casstore.checkpoints import Checkpoints
from casstore.errors import NotFoundError


def resolve_name(store: Store, name: str) -> str:
    """Return the step that `RUN/latest` or `RUN/best` stands for. An existing name comes first."""
    run_name, _, alias = check_name(name).rpartition("/")
    if not run_name or alias not in ("latest", "best") or store.exists(name):
        return name
    run = Checkpoints(store, run_name)
    if not (steps := run.steps()):
        raise NotFoundError(
            f"there is no value named {name!r} in {store.location}, and {run_name!r} has no steps"
        )
    return run.name(steps[-1] if alias == "latest" else _best(store, run_name, steps))


def _best(store: Store, run_name: str, steps: list[int]) -> int:
    """Rank the steps as the program that saved the newest one did."""
    meta: Any = store.info(f"{run_name}/{steps[-1]}").meta
    match meta:
        case {"metrics": {"best_step": int(step)}} if step in steps:  # Trainer's own choice
            return step
        case {"best_by": {"metric": str(metric), "mode": "min" | "max" as mode}}:
            if (best := Checkpoints(store, run_name, metric=metric, mode=mode).best) is None:
                raise NotFoundError(f"no step of {run_name!r} has a value for {metric!r}")
            return best
    raise NotFoundError(
        f"{run_name!r} has no best step, because its newest step records no metric= to rank by: "
        f"name a step, which `casstore ls STORE {run_name} --sort METRIC` helps to choose"
    )


def parse_key(root: Node, text: str) -> Path:
    """Convert text such as `state/layers/0` to a path. A stored key may itself contain slashes."""
    children = root.children if isinstance(root, Branch) else {}
    by_text = {str(key): key for key in children} | {k: k for k in children if isinstance(k, str)}
    if text in by_text:
        return (by_text[text],)
    for separator in "/.":
        for end in reversed(range(len(text))):
            if text[end] == separator and (key := by_text.get(text[:end])) is not None:
                rest = text[end + 1 :]
                return (key, *parse_key(children[key], rest)) if rest else (key,)
    return tuple(text.split("/"))
