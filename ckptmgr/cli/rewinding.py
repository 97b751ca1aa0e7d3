"""`ckptmgr rollback`."""

from ckptmgr.catalog.folders import Alone, RunFolders
from ckptmgr.catalog.listing import CatalogEntry, scan
from ckptmgr.catalog.tombstones import tombstones_in
from ckptmgr.cli import output
from ckptmgr.cli.runs import config_of, folder_of
from ckptmgr.cli.verifying import require_sound
from ckptmgr.errors import NotFoundError


def rollback(run: str, number: int, mirror: str | None) -> None:
    """Set aside what follows checkpoint `number`, once that has proved sound."""
    config = config_of(run, mirror)
    url = folder_of(config).url
    folders = RunFolders(config, Alone())
    files: list[CatalogEntry] = []
    generations = [0]
    for history in reversed(folders.histories):  # the run's own folder first
        found = scan(history.folder)
        if mirror and history is not folders.history and not found:
            raise NotFoundError(
                f"The mirror {history.folder.url} holds no checkpoint. Check its location."
            )
        files += found.values()
        generations += [each.generation for each in tombstones_in(history.folder.sizes())]
    generations += [file.metadata.generation for file in files if file.metadata]
    target = next((file for file in files if file.number == number), None)
    if target is None:
        raise NotFoundError(f"{url} has no checkpoint {number}. `ckptmgr ls` shows what it has.")
    require_sound(target.path, folders.options_for(target.path), "Nothing was moved.")
    run_ids = folders.run_ids()
    for history in folders.histories:
        folders.set_aside(history, number, run_ids, max(generations) + 1)
    output.show(f"The run goes on from {target.path}.")
