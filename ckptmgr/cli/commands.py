"""Each command's arguments and help. Its work is in a module of its own."""

import warnings
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import get_args

import click

from ckptmgr.cli.output import Warnings, show, text
from ckptmgr.cli.runs import Best
from ckptmgr.config.export import Format, Precision
from ckptmgr.config.policy import Mode
from ckptmgr.errors import CheckpointError
from ckptmgr.logs import log

_DTYPES = ["float32", "float16", "bfloat16"]


def _one_of(*choices: str) -> click.Choice[str]:
    return click.Choice(choices, case_sensitive=False)


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  ckptmgr {line}" for line in lines)


def _run(module: str, function: str, arguments: dict[str, object]) -> None:
    """Do a command's work, and turn whatever goes wrong into one message."""
    log.addHandler(handler := Warnings())
    level = log.level
    try:
        with warnings.catch_warnings(action="ignore"):  # such as other libraries' deprecations
            getattr(import_module(f"ckptmgr.cli.{module}"), function)(**arguments)
    except BrokenPipeError:
        raise
    except Exception as error:
        reason = error if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        show(text(f"Error: {' '.join(str(reason).split())}", "red"), stderr=True)
        raise SystemExit(1) from None
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_mirror = click.option("--mirror", metavar="LOCATION", help="The run's mirror.")
_ema = click.option("--ema", is_flag=True, help="Take the moving average, not the model.")
_metric = click.option("--metric", help="The metric to rank by. By default, the run's own.")
_mode = click.option("--mode", type=_one_of("min", "max"), help="Whether low or high is best.")
_count = click.IntRange(min=1)


def _best(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--best` and `--mode`, which reach the command as one value."""

    @click.option("--best", metavar="METRIC", help="Take the run's best checkpoint by this metric.")
    @_mode
    @wraps(command)
    def with_best(best: str | None, mode: Mode | None, **arguments: object) -> None:
        if mode and not best:
            raise click.UsageError("--mode needs --best METRIC.")
        if best == "":
            raise click.UsageError("--best needs the name of a metric.")
        command(best=Best(best, mode) if best else None, **arguments)

    return with_best


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_examples("ls s3://bucket/run-7", "inspect runs/first/checkpoint-9.pth", "ls --help"),
)
@click.version_option(package_name="ckptmgr", message="ckptmgr %(version)s")
def main() -> None:
    """List, check and convert PyTorch checkpoints, whoever wrote them.

    A location is a path or URL; S3 is set up through AWS's usual variables. A RUN is a folder of
    checkpoints, or the config file that names one. No command runs code from a checkpoint.
    """


@main.command(
    epilog=_examples("ls runs/first", "ls runs", "ls run --mirror s3://bucket/run --metric acc")
)
@click.argument("run")
@_mirror
@_metric
@_mode
@_json
def ls(**arguments: object) -> None:
    """List a run's checkpoints, or the runs in a folder."""
    _run("listing", "ls", arguments)


@main.command(epilog=_examples("inspect runs/first/checkpoint-9.pth", "inspect last.ckpt --stats"))
@click.argument("file")
@click.option("--stats", is_flag=True, help="Read the tensors, for their norms and NaN counts.")
@click.option("--all", "show_all", is_flag=True, help="Show long lists in full.")
@_json
@_best
def inspect(**arguments: object) -> None:
    """Show what a checkpoint holds, without reading its tensors."""
    _run("inspecting", "inspect", arguments)


@main.command(epilog=_examples("verify s3://bucket/run-7", "verify model.safetensors"))
@click.argument("location", metavar="RUN_OR_FILE")
@_json
@_best
def verify(**arguments: object) -> None:
    """Check every byte, and exit with status 1 on damage."""
    _run("verifying", "verify", arguments)


@main.command(epilog=_examples("diff run/checkpoint-8.pth run/checkpoint-9.pth"))
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@_json
@_best
def diff(**arguments: object) -> None:
    """Show what differs, and how far each layer has moved."""
    _run("diffing", "diff", arguments)


@main.command(
    epilog=_examples(
        "prune run --last 3 --best 1", "prune checkpoints.toml --yes", "prune run --free damaged"
    )
)
@click.argument("run")
@click.option("--last", type=_count, help="Keep this many of the newest.")
@click.option(
    "--best",
    type=click.IntRange(min=0),
    help="Keep this many of the best. By default, what the run itself holds as its best.",
)
@click.option("--every", type=_count, help="Keep one for every this many epochs or steps.")
@click.option("--pending", type=_count, help="Keep this many of the newest that have no score yet.")
@_metric
@_mode
@click.option(
    "--free",
    metavar="NAME",
    multiple=True,
    help="Delete this subfolder of set-aside or damaged checkpoints. 'set-aside' and 'damaged' "
    "stand for all of that kind.",
)
@click.option("--yes", is_flag=True, help="Delete. Without this, only show what would go.")
@_json
def prune(**arguments: object) -> None:
    """Show what the Keep rules would delete, and why.

    The newest always stays, and what stays is verified first. A mirror is left alone. It is
    safe to run while the job is saving.
    """
    _run("pruning", "prune", arguments)


@main.command(epilog=_examples("rollback run 1200", "rollback run 1200 --mirror s3://bucket/run"))
@click.argument("run")
@click.argument("number", metavar="N", type=click.IntRange(min=0))
@_mirror
def rollback(**arguments: object) -> None:
    """Move the checkpoints after N into a subfolder.

    Stop the job first. If the run has a mirror, pass it too. Otherwise the next resume finds the
    later checkpoints there, and continues from them.
    """
    _run("rewinding", "rollback", arguments)


@main.command(
    epilog=_examples("cp run/checkpoint-9.pth s3://bucket/kept/", "cp run kept/ --best val_loss")
)
@click.argument("source")
@click.argument("destination")
@_best
def cp(**arguments: object) -> None:
    """Copy a checkpoint or a folder of them, and verify the copy.

    DESTINATION is a folder if it is one, ends in a slash or has no suffix. Nothing is overwritten.
    """
    _run("copying", "cp", arguments)


@main.command(
    epilog=_examples(
        "convert run/checkpoint-9.pth model.safetensors --ema --dtype bfloat16",
        "convert sharded-run/checkpoint-9.pth whole.pth",
    )
)
@click.argument("source")
@click.argument("destination")
@click.option("--weights-only", is_flag=True, help="Write the model's state dict alone.")
@click.option("--prefix", help="Take only the weights below this entry or key, and drop it.")
@_ema
@click.option("--dtype", type=_one_of(*_DTYPES), help="Cast the floating-point weights.")
@_best
def convert(**arguments: object) -> None:
    """Write a checkpoint as one plain file, or its weights alone.

    --ema, --prefix, --dtype and a DESTINATION that ends in .safetensors each mean weights alone.
    """
    _run("converting", "convert", arguments)


@main.command(
    epilog=_examples("average run --last 5 -o mean.safetensors", "average a.pth b.pth -o mean.pth")
)
@click.argument("sources", metavar="RUN_OR_FILES...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    "destination",
    metavar="FILE",
    required=True,
    help="A .pth or .safetensors file.",
)
@click.option("--last", type=_count, help="Take this many of the newest.")
@click.option("--best", type=_count, help="Take this many of the best.")
@_metric
@_mode
@click.option("--weight", "weights", type=float, multiple=True, help="One for each checkpoint.")
@_ema
def average(**arguments: object) -> None:
    """Write the mean of some checkpoints' weights.

    List the files from oldest to newest. Any order will do if each name has a number after
    "checkpoint", "epoch" or "step".
    """
    _run("converting", "average", arguments)


@main.command(
    epilog=_examples(
        "export run out -f huggingface --best eval_loss --precision bf16",
        "export run/checkpoint-9.pth out --model nets:small -f onnx --input x:2x3x224x224",
        "export run out --model nets:lm -f pt2 --input ids:2x64:int64:0:1000",
        "export run out --model nets:lm -f onnx --inputs ids.pt --dynamic-axis ids:1:tokens",
    )
)
@click.argument("checkpoint")
@click.argument("directory")
@click.option(
    "--model",
    metavar="MODULE:FACTORY",
    help="What builds the model. The huggingface format needs none.",
)
@click.option("-f", "--format", "formats", type=_one_of(*get_args(Format)), multiple=True)
@click.option(
    "--input",
    "specs",
    metavar="NAME:SHAPE[:DTYPE[:LOW:HIGH]]",
    multiple=True,
    help="Once for each input. Integers need their range.",
)
@click.option("--inputs", metavar="FILE", help="Example tensors, in place of --input.")
@click.option(
    "--dynamic-axis",
    "axes",
    metavar="INPUT:AXIS:NAME",
    multiple=True,
    help="Once for each axis that may vary. By default, only the first of each input, as batch.",
)
@click.option("--prefix", help="Take only the weights below this, such as a Lightning attribute.")
@click.option("--precision", type=_one_of(*get_args(Precision)))
@click.option("--config", metavar="FILE", help="A config file whose `export` has further settings.")
@_ema
@_json
@_best
def export(**arguments: object) -> None:
    """Export a checkpoint's weights for serving, and verify the result.

    MODULE is imported, from the current folder too, and FACTORY is called with no arguments.
    """
    _run("exporting", "export", arguments)
