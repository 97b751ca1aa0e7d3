"""A folder of artifacts: publishing into it, and its manifest."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import cast

from ckptmgr.deploy import whole_files
from ckptmgr.deploy.entries import Entry, FileDigest, Manifest
from ckptmgr.deploy.whole_files import Commit, Content
from ckptmgr.errors import ConflictError, StorageError
from ckptmgr.formats.reader import is_plain_name
from ckptmgr.storage import Folder, Location, open_folder

MANIFEST = "manifest.json"
_CONFIGS = ("adapter_config.json", "config.json")  # a folder does not load without its config
_SIDE_FILES = "model."
_VERSION = 1


class ArtifactFolder:
    """Where artifacts go. Building one touches nothing.

    Args:
        directory: The folder.
        options: For the remote filesystem.
        is_scratch: Whether a file may be replaced though no export is known to have written it.
    """

    def __init__(
        self, directory: Location, options: Mapping[str, object] | None, *, is_scratch: bool = False
    ) -> None:
        self.folder = open_folder(directory, options)
        self.options = options
        self._is_scratch = is_scratch

    def entries(self) -> dict[str, Entry]:
        """Return what the manifest lists, by format."""
        return dict(self._manifest()["artifacts"])

    def require_room(self, names: Iterable[str]) -> None:
        """Raise if the folder cannot be used, or one of these names is somebody's file."""
        ours = _names_in(self._manifest())
        taken = self.folder.items().keys() & set(names)
        if (theirs := taken - ours) and not self._is_scratch:
            raise ConflictError(
                f"{self.folder.locate(min(theirs))} was not written by an export, and was left as "
                "it is. Use another folder."
            )

    def users_files(self, name: str) -> set[str]:
        """Return the files in an artifact's folder that no export has listed."""
        listed = {path for entry in self.entries().values() for path in entry.get("files", ())}
        return {file for file in self._subfolder(name).sizes() if f"{name}/{file}" not in listed}

    def publish(self, path: Path, entry: Entry) -> Entry:
        """Publish a local folder, or a file and all that lies beside it. Return its full entry."""
        if path.is_dir():
            files = [(file.name, file) for file in sorted(path.iterdir())]
            return self.publish_folder(path.name, files, entry)

        # The main file goes last. It names its side files, so it never uses another export's.
        side_files = [file for file in path.parent.iterdir() if file != path]
        self._claim(path.name)
        _sweep(self.folder, _SIDE_FILES)
        with ExitStack() as stack:
            commits, digests = self._upload(stack, ((f.name, f) for f in [*side_files, path]))
            entry = entry | {"path": path.name, "files": digests}
            stale = self._files_of(entry["format"]) - digests.keys()
            commit_manifest = stack.enter_context(self._listing(entry))
            for commit in commits.values():
                commit()
            commit_manifest()
        for name in stale & self.folder.sizes().keys():
            if name.startswith(_SIDE_FILES):
                self.folder.delete(name)
        return entry

    def publish_folder(
        self, name: str, files: Iterable[tuple[str, Content]], entry: Entry
    ) -> Entry:
        """Publish files as a folder. Each is sent before the next is asked for."""
        configs = [f"{name}/{config}" for config in _CONFIGS]
        self._claim(name)
        _sweep(self._subfolder(name), "")
        with ExitStack() as stack:
            paths = ((f"{name}/{file}", content) for file, content in files)
            commits, digests = self._upload(stack, paths)
            entry = entry | {"path": name, "files": digests}
            earlier = {path for path in self._files_of(entry["format"]) if _lies_in(name, path)}
            commit_manifest = stack.enter_context(self._listing(entry))

            # Its files keep their names, so it has no config while they change.
            withdrawn = [path for path in configs if path in earlier or path in commits]
            for path in [*withdrawn, *sorted(earlier - commits.keys())]:
                folder, file = self._parent_of(path)
                folder.delete(file)
            for path in sorted(commits, key=lambda path: path in configs):
                commits[path]()
            commit_manifest()
        return entry

    def _upload(
        self, stack: ExitStack, files: Iterable[tuple[str, Content]]
    ) -> tuple[dict[str, Commit], dict[str, FileDigest]]:
        """Send files unseen. Of two with one path, the first counts."""
        commits = {}
        digests = {}
        for path, content in files:
            if path not in digests:
                folder, name = self._parent_of(path)
                digests[path] = whole_files.digest_of(content)
                commits[path] = stack.enter_context(whole_files.uploading(folder, {name: content}))
        return commits, digests

    def _subfolder(self, path: str) -> Folder:
        return open_folder(self.folder.locate(path), self.options)

    def _parent_of(self, path: str) -> tuple[Folder, str]:
        parent, _, name = path.rpartition("/")
        return (self._subfolder(parent) if parent else self.folder), name

    def _manifest(self) -> Manifest:
        if MANIFEST not in self.folder.sizes():
            return {"ckptmgr_manifest": _VERSION, "artifacts": {}}
        manifest = whole_files.read_json(self.folder, MANIFEST)
        is_ours = manifest.get("ckptmgr_manifest") == _VERSION
        if not (is_ours and isinstance(manifest.get("artifacts"), dict)):
            raise ConflictError(
                f"{self.folder.locate(MANIFEST)} was written by another tool, or by a later "
                "ckptmgr. Use another folder."
            )
        return cast(Manifest, manifest)

    def _files_of(self, format: str) -> set[str]:
        return set(self.entries().get(format, {}).get("files", ()))

    def _claim(self, name: str) -> None:
        """Record a name before its file appears, or after a kill that would look like a user's."""
        self.require_room([name])
        manifest = self._manifest()
        if name not in _names_in(manifest):
            manifest["begun"] = [*manifest.get("begun", ()), name]
            with self._uploading(manifest) as commit:
                commit()

    def _listing(self, entry: Entry) -> AbstractContextManager[Commit]:
        """Send, unseen, the manifest that lists `entry`."""
        manifest = self._manifest()
        manifest["artifacts"][entry["format"]] = entry
        manifest["begun"] = [name for name in manifest.get("begun", ()) if name != entry["path"]]
        return self._uploading(manifest)

    def _uploading(self, manifest: Manifest) -> AbstractContextManager[Commit]:
        return whole_files.uploading(self.folder, {MANIFEST: whole_files.to_json(manifest)})


def _names_in(manifest: Manifest) -> set[str | None]:
    published = (entry.get("path") for entry in manifest["artifacts"].values())
    return {*manifest.get("begun", ()), *published}


def _lies_in(folder: str, path: str) -> bool:
    first, *rest = path.split("/")
    return first == folder and bool(rest) and all(map(is_plain_name, rest))


def _sweep(folder: Folder, prefix: str) -> None:
    with suppress(StorageError):  # tidying may need a permission that writing does not
        folder.sweep(prefix)
