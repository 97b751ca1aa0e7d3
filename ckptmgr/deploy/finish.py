"""The export that `finish()` runs: which weights, on which rank, and what is checked early."""

from torch import nn

from ckptmgr.catalog import CheckpointInfo
from ckptmgr.catalog.folders import RunFolders
from ckptmgr.config.export import ExportConfig
from ckptmgr.config.policy import Retention, keeps_best, ranking
from ckptmgr.deploy.entries import Source
from ckptmgr.deploy.inputs import Inputs
from ckptmgr.deploy.manifest import Artifact, Destination
from ckptmgr.deploy.pipeline import export_on_main, rehearse
from ckptmgr.deploy.targets.huggingface import require_pretrained
from ckptmgr.deploy.toolchains import require
from ckptmgr.distributed import Coordinator
from ckptmgr.errors import CheckpointError, MismatchError, NotFoundError
from ckptmgr.files import load
from ckptmgr.objects.handlers.averages import Shadows, copy_in
from ckptmgr.objects.handlers.modules import ModuleHandler
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.registry import EXTRAS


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
        self._config, self._keep, self._model, self._ema = config, keep, model, model_ema
        self._folders, self._coordinator = folders, coordinator
        directory = config.directory or folders.history.folder.locate("export")
        self._destination = Destination(directory, folders.options_for(directory))
        self._inputs: Inputs | None = None
        if config.weights == "best" and not keeps_best(keep):
            raise CheckpointError(
                "Exporting the best weights needs the best checkpoint to be kept: pass "
                "keep=Keep(best=1, metric='val_loss')."
            )
        module = self._module()
        require(config)
        if "huggingface" in config.formats:
            require_pretrained(module)
        if coordinator.is_leader:  # only rank 0 need see the inputs, or have room for a copy
            if config.directory:
                self._destination.require_room(config)
            self._inputs = self._read_inputs(module)
            rehearse(module, self._inputs, config)

    def export(self, number: int | None) -> dict[str, Artifact]:
        """Export on rank 0, whose last save was N=`number`. Every rank gets the artifacts."""
        folders, config = self._folders, self._config
        shadows = copy_in(self._ema, self._model, is_sure=True)

        def prepare(copy: nn.Module) -> tuple[Inputs, Source]:
            if config.weights == "best":
                path: str | None = self._load_best(copy, folders.best())
            else:
                path = next((i.path for i in folders.checkpoints() if i.number == number), None)
            if config.weights == "ema" and isinstance(shadows, Shadows):
                copy.load_state_dict(shadows.state_dict(), strict=False)
            source = {"checkpoint": path, "weights": config.weights}
            return self._inputs or self._read_inputs(copy), source

        model = self._module()
        return export_on_main(
            self._coordinator, "finish()", model, config, self._destination, prepare
        )

    def _module(self) -> nn.Module:
        keyword, module = "model", self._model
        if self._config.weights == "ema":
            keyword, module = "model_ema", copy_in(self._ema, self._model, is_sure=True)
            if isinstance(module, Shadows):  # `export` puts them into a copy of the model
                module.require_whole()
                module = self._model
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
        data = load(info.path, keys=["model", EXTRAS], storage_options=options)
        try:
            ModuleHandler(model).prepare(data["model"], data[EXTRAS]["about"]["model"])()
        except Mismatch as mismatch:
            raise MismatchError(f"{info.path} does not fit the model: {mismatch}.") from None
        return info.path
