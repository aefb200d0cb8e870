"""`push` and `pull`: copy names and blobs from one store into another."""

from casstore._repository.ordering import Ticket
from casstore._repository.repository import Repository
from casstore._repository.transfer.copying import Transfer
from casstore._repository.transfer.mirroring import Mirroring
from casstore._repository.transfer.options import Options, TransferReport


def transfer(
    source: Repository, target: Repository, options: Options, ticket: Ticket
) -> TransferReport:
    """Copy names and blobs. `ticket` covers all names of the target."""
    if not options.dry_run:
        target.require_writable()
    if source.backend.root == target.backend.root:
        raise ValueError(f"{source.backend.root} is both the source and the target")
    ticket.wait()
    with source.ticket() as reading:
        reading.wait()
    if options.delete:
        (mirroring := Mirroring(source, target, options, ticket)).mirror()
        return mirroring.report()
    run = Transfer(source, target, options, ticket)
    if options.if_version is not None:
        run.move_names([options.prefix])
    else:
        run.move_names(run.list_names())
        run.move_blobs()
    return run.report()
