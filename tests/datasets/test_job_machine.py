"""Jobs, shards, crashes and retries in any order, against a model."""

import itertools
import tempfile
from contextlib import ExitStack, suppress
from unittest.mock import patch

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from casstore import Store
from casstore.datasets import Dataset, DatasetError, DatasetWriter

# Each job's number of shards. Those in lower case append.
JOBS = {"A": 1, "B": 2, "C": 3, "d": 1, "e": 2, "f": 2, "g": 1}
ROWS = 3


def rows_of(job, shard):
    return [f"{job}{shard}{row}" for row in range(ROWS - shard)]


def elements_of(job):
    turns = itertools.zip_longest(*(rows_of(job, shard) for shard in range(JOBS[job])))
    return [element for turn in turns for element in turn if element]


class Jobs(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.store = Store(self.stack.enter_context(tempfile.TemporaryDirectory()), durable=False)
        self.stack.enter_context(patch("casstore.datasets._generations._CHUNKS_PER_SEGMENT", 2))
        self.stack.enter_context(patch("casstore.datasets._history._APPENDS_IN_ROOT", 1))
        self.finished = []
        self.unfinished = {}  # each job's sealed shards, in the order in which the jobs started
        self.replaced = set()

    def teardown(self):
        self.stack.close()

    @rule(
        job=st.sampled_from(list(JOBS)),
        shard=st.integers(0, 2),
        loop=st.sampled_from(["plain", "count", "cursor", "resume=False"]),
        crash=st.none() | st.tuples(st.integers(0, ROWS), st.sampled_from(["kill", "raise"])),
    )
    def run_shard(self, job, shard, loop, crash):
        shard, append = shard % JOBS[job], job.islower()
        if append and loop in ("count", "resume=False"):  # these depend on the other jobs
            loop = "plain"
        options = {"job": job, "shard": shard, "shards": JOBS[job], "append": append}
        options |= {"meta": job, "resume": False if loop == "resume=False" else None}
        is_new = job not in self.finished and job not in self.unfinished
        rewrites = [other for other in self.unfinished if other.isupper()]
        must_wait = append and is_new and not self.replaced.issuperset(rewrites)
        try:
            writer = DatasetWriter(self.store, "d", **options)
        except DatasetError as error:
            assert must_wait and "unfinished" in str(error)
            return
        assert not must_wait
        if is_new:
            self.unfinished[job] = set()
        if self.write(writer, rows_of(job, shard), loop, crash) and job in self.unfinished:
            self.seal(job, shard)

    def write(self, writer, rows, loop, crash):
        with suppress(InterruptedError), writer:
            start = writer.count if loop == "count" else loop == "cursor" and writer.cursor
            for number in range(start or 0, len(rows)):
                writer.append(rows[number])
                if crash and number >= crash[0]:
                    if crash[1] == "kill":
                        writer._closing().close()
                    raise InterruptedError
                writer.flush(cursor=number + 1 if loop == "cursor" else None)
            return True
        return False

    def seal(self, job, shard):
        self.unfinished[job].add(shard)
        if len(self.unfinished[job]) < JOBS[job]:
            return
        if job.isupper():
            earlier = list(itertools.takewhile(job.__ne__, self.unfinished))
            self.replaced |= {*self.finished, *earlier}
            self.finished = []
            for other in earlier:
                del self.unfinished[other]
        del self.unfinished[job]
        self.finished.append(job)

    @rule(job=st.sampled_from(list(JOBS)), order=st.permutations(range(3)))
    def run_job(self, job, order):
        for shard in order:
            self.run_shard(job, shard, "plain", None)

    @rule()
    def collect(self):
        self.store.gc()
        assert self.store.check().ok

    @precondition(lambda self: self.finished)
    @invariant()
    def readers_see_the_finished_jobs(self):
        data = Dataset(self.store, "d")
        assert list(data) == [element for job in self.finished for element in elements_of(job)]
        assert (data.meta, data.complete) == (self.finished[-1], True)


TestJobs = Jobs.TestCase
TestJobs.settings = settings(
    max_examples=15, stateful_step_count=20, deadline=None, derandomize=True
)
