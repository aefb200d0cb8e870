"""Moves old appends out of a dataset's root, so that the cost of an append does not grow.

They go to a chain of pages, which only readers follow. A retried writer finds its job among them
through a trie over the hashes of the jobs' names. Pages and nodes never change, and lie in the
folder of the generation whose writer made them.
"""

import os
from collections import defaultdict

from casstore._core import (
    Generation,
    Generations,
    JobNode,
    Listing,
    Manifest,
    Page,
    Transaction,
    decode_job_node,
    encode_job_node,
    encode_page,
    is_named,
    names,
    short_hash,
)

_APPENDS_IN_ROOT = 16
_JOBS_PER_NODE = 64


def _digest(job: str) -> str:
    return short_hash(names.encode_text(job)).hex()


class History:
    """The history of one version of a root."""

    def __init__(self, generations: Generations, root: Manifest) -> None:
        self._generations, self._root = generations, root

    def find(self, job: str) -> Generation | None:
        """Return the generation in the history that a named job wrote, or None."""
        child, digest = self._generations.listing_of(self._root).jobs, _digest(job)
        for digit in digest:
            node = self._node(child)
            if (child := node.nodes.get(digit)) is None:
                break
        return found._replace(job=job) if (found := node.jobs.get(digest)) else None

    def shorten(self, transaction: Transaction, listing: Listing) -> Listing:
        """Return `listing` without its old appends if it has many, and store those."""
        if len(finished := listing.finished) <= _APPENDS_IN_ROOT + 1:
            return listing
        first, *old, last = finished
        name = _new_name(last.id, "history")
        self._commit(transaction, name, encode_page(name, Page(tuple(old), listing.history)))
        jobs = {_digest(part.job): part for part in old if part.job and is_named(part.job)}
        top = self._insert(transaction, last.id, listing.jobs, jobs, 0) if jobs else listing.jobs
        return Listing((first, last, *listing.unfinished), name, top, listing.replaced)

    def _insert(
        self,
        transaction: Transaction,
        folder: str,
        child: str | None,
        jobs: dict[str, Generation],
        depth: int,
    ) -> str:
        """Store a copy of the node `child` that also finds `jobs`, and return its name."""
        node = self._node(child)
        jobs, nodes = node.jobs | jobs, dict(node.nodes)
        if nodes or len(jobs) > _JOBS_PER_NODE:
            by_digit = defaultdict[str, dict[str, Generation]](dict)
            for digest, generation in jobs.items():
                by_digit[digest[depth]][digest] = generation
            for digit, group in by_digit.items():
                nodes[digit] = self._insert(transaction, folder, nodes.get(digit), group, depth + 1)
            jobs = {}
        name = _new_name(folder, "jobs")
        self._commit(transaction, name, encode_job_node(name, JobNode(jobs, nodes)))
        return name

    def _node(self, child: str | None) -> JobNode:
        if child is None:
            return JobNode({}, {})
        with self._generations.reading_history(self._root, child):
            return decode_job_node(self._generations.read_child(child))

    def _commit(self, transaction: Transaction, name: str, head: bytes) -> None:
        transaction.commit(name, head, tree=self._generations.manifests)


def _new_name(folder: str, kind: str) -> str:
    return f"{folder}/{kind}-{os.urandom(8).hex()}"  # several writers may finish an append at once
