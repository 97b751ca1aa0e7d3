"""A handler for each kind of object: it captures, checks and loads that kind."""

from ckptmgr.objects.handler import Handler
from ckptmgr.objects.handlers.averages import AverageHandler, ShadowsHandler
from ckptmgr.objects.handlers.deepspeed_engines import EngineModuleHandler, ProgressHandler
from ckptmgr.objects.handlers.deepspeed_optimizers import FlatOptimizerHandler
from ckptmgr.objects.handlers.generators import GeneratorHandler
from ckptmgr.objects.handlers.loaders import LoaderHandler
from ckptmgr.objects.handlers.modules import ModuleHandler
from ckptmgr.objects.handlers.optimizers import CustomOptimizerHandler, OptimizerHandler
from ckptmgr.objects.handlers.plain import PlainObjectHandler
from ckptmgr.objects.handlers.schedulers import SchedulerHandler
from ckptmgr.objects.handlers.sharded_optimizers import ShardedOptimizerHandler
from ckptmgr.objects.handlers.stateful import ScalerHandler, StatefulHandler

HANDLERS: list[type[Handler]] = [
    AverageHandler,
    EngineModuleHandler,
    ModuleHandler,
    ProgressHandler,
    FlatOptimizerHandler,
    ShardedOptimizerHandler,
    CustomOptimizerHandler,
    OptimizerHandler,
    LoaderHandler,
    ShadowsHandler,
    SchedulerHandler,
    ScalerHandler,
    StatefulHandler,
    GeneratorHandler,
    PlainObjectHandler,
]
"""An object gets the first that takes it. A container that none takes is filled in place.

A new handler goes before the general ones that would take its objects too.
"""
