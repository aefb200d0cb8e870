"""The parts of an open store that its pipelines work on."""

from casstore._storage.directory import Directory
from casstore._storage.generations import Generations
from casstore._storage.manifests import Manifests
from casstore._storage.objects import Objects
from casstore._storage.writer import Writer
from casstore.errors import ReadOnlyError


class Parts:
    def __init__(
        self, directory: Directory, *, compress: bool, durable: bool, verify: bool, read_only: bool
    ) -> None:
        self.directory = directory
        self.verify = verify
        self.blobs = Objects(directory, "blobs", compress=compress, verify=verify)
        self.chunks = Objects(directory, "chunks", compress=compress, verify=verify)
        self.manifests = Manifests(directory)
        self.generations = Generations(directory)
        self._durable = durable
        self.read_only = read_only

    def require_writable(self) -> None:
        if self.read_only:
            raise ReadOnlyError(f"the store at {self.directory.root} was opened read-only")

    def writer(self, small_files: int = 0) -> Writer:
        self.require_writable()
        return Writer(self.directory, durable=self._durable, small_files=small_files)
