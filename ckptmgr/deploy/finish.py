"""The export that `finish()` runs: which weights, on which rank, and what is checked early."""

from functools import partial

from torch import nn

from ckptmgr.catalog import CheckpointInfo
from ckptmgr.catalog.folders import RunFolders
from ckptmgr.catalog.listing import describe
from ckptmgr.config.export import ExportConfig
from ckptmgr.config.policy import Retention, keeps_best, ranking
from ckptmgr.deploy.artifact import Artifact
from ckptmgr.deploy.copying import require_copyable
from ckptmgr.deploy.huggingface.from_checkpoint import processor_files_in
from ckptmgr.deploy.huggingface.from_model import require_pretrained
from ckptmgr.deploy.inputs import Inputs
from ckptmgr.deploy.manifest import ArtifactFolder
from ckptmgr.deploy.pipeline import Prepared, export_on_main, rehearse
from ckptmgr.deploy.targets import main_names
from ckptmgr.deploy.toolchains import require
from ckptmgr.distributed import Coordinator
from ckptmgr.errors import CheckpointError, NotFoundError
from ckptmgr.formats import open_checkpoint
from ckptmgr.objects.averages import Shadows, copy_in
from ckptmgr.provenance import header_of, sources_of
from ckptmgr.storage import open_parent
from ckptmgr.weights import load_weights


class Exporter:
    """Exports for `finish()`. Building it checks the settings, so mistakes show before training."""

    def __init__(
        self,
        config: ExportConfig,
        keep: Retention,
        folders: RunFolders,
        coordinator: Coordinator,
        model: object,
        model_ema: object,
    ) -> None:
        self._config = config
        self._keep = keep
        self._folders = folders
        self._coordinator = coordinator
        self._model = model
        self._ema = model_ema
        directory = config.directory or folders.history.folder.locate("export")
        self._destination = ArtifactFolder(directory, folders.options_for(directory))
        self._inputs: Inputs | None = None
        if config.weights == "best" and not keeps_best(keep):
            raise CheckpointError(
                "Exporting the best weights needs the best checkpoint to be kept: pass "
                "keep=Keep(best=1, metric='val_loss')."
            )
        module = self._module()
        require_copyable(module)
        require(config)
        if "huggingface" in config.formats:
            require_pretrained(module)
        if coordinator.is_leader:  # only rank 0 need see the inputs, or have room for a copy
            if config.directory:
                self._destination.require_room(main_names(config))
            self._inputs = self._read_inputs(module)
            rehearse(module, self._inputs, config)

    def export(self, number: int | None) -> dict[str, Artifact]:
        """Export on rank 0, whose last save was N=`number`. Every rank gets the artifacts."""
        prepare = partial(self._prepare, number)
        return export_on_main(
            self._coordinator, "finish()", self._module(), self._config, self._destination, prepare
        )

    def _prepare(self, number: int | None, copy: nn.Module) -> Prepared:
        """Give rank 0's copy the weights that are wanted."""
        weights = self._config.weights
        paths = {info.number: info.path for info in self._folders.checkpoints()}
        path = None if number is None else paths.get(number)
        if weights == "best":
            path = self._load_best(copy, self._folders.best())
        elif weights == "ema":
            average = self._average()
            if isinstance(average, Shadows):
                copy.load_state_dict(average.state_dict(), strict=False)

        inputs = self._inputs or self._read_inputs(copy)
        source = {"checkpoint": path, "weights": weights}
        processor_files = {}
        if paths and "huggingface" in self._config.formats:
            processor_files = self._processor_files(path or paths[max(paths)])
        return Prepared(inputs, source, processor_files, self._header(path) if path else {})

    def _header(self, path: str) -> dict[str, str]:
        folder, name = open_parent(path, self._folders.options_for(path))
        return header_of(sources_of(describe(folder, name).metadata, {}))

    def _processor_files(self, path: str) -> dict[str, bytes]:
        with open_checkpoint(path, self._folders.options_for(path)) as reader:
            return processor_files_in(reader)

    def _average(self) -> nn.Module | None:
        return copy_in(self._ema, self._model, is_sure=True)

    def _module(self) -> nn.Module:
        """Return the module to copy. An average that is a list goes into a copy of the model."""
        keyword = "model"
        module = self._model
        if self._config.weights == "ema":
            keyword = "model_ema"
            average = self._average()
            if isinstance(average, Shadows):
                average.require_whole()
            else:
                module = average
        if not isinstance(module, nn.Module):
            raise CheckpointError(
                f"Exporting the {self._config.weights} weights needs a module in {keyword}=."
            )
        return module

    def _read_inputs(self, module: nn.Module) -> Inputs:
        return Inputs(module, self._config, self._folders.options_for(self._config.inputs))

    def _load_best(self, model: nn.Module, info: CheckpointInfo | None) -> str:
        if info is None:
            raise NotFoundError(
                "Cannot export the best weights: no checkpoint in "
                f"{self._folders.history.folder.url} "
                f"has a score for {ranking(self._keep).metric!r}. Pass it in metrics= to save."
            )
        options = self._folders.options_for(info.path)
        load_weights(model, info.path, storage_options=options)
        return info.path
