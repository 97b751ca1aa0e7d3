"""Each figure that has a target, and how to work it out from the samples."""

import itertools
from functools import partial

from benchmarks import (
    bounds,
    cluster,
    extras,
    hosts,
    long_runs,
    planning,
    serving,
    sharded,
    trainer,
)
from benchmarks.contenders import BACKGROUND, BLOCKING, COPY, OURS, RAW
from benchmarks.remote import BARE, ONE, SAMPLE_BYTES, UPLOAD_FILE

TORCH = "torch.save, torch.load"
PEERS = [name for name in BLOCKING if name not in (OURS, RAW)]
LOST = "Training time lost to a background save"


def local_targets(results):
    """Yield the targets for one process."""
    median = results.median

    def ratio(task, *others, quantity="seconds"):
        return lambda: median(task, OURS, quantity) / min(median(task, o, quantity) for o in others)

    def size():
        return median("sizes", "2 GB", "bytes")

    def worst(task, quantity):
        return max(results.samples[task][OURS][quantity])

    def speedup(task):
        seconds_per_byte = median(task, f"{ONE}, 64 MiB") / SAMPLE_BYTES
        return lambda: seconds_per_byte * size() / median(task, f"{OURS}, 2 GB")

    def growth(action):
        return lambda: median(f"{action}, 8 GB", OURS) / median(f"{action}, 0.8 GB", OURS)

    def sent(when):
        return median("S3 save, 2 GB that is 99% frozen", f"{OURS}, {when}", "sent")

    def held():
        return results.samples["memory over 100 saves"][OURS]["bytes"]

    def of_share(task):
        return worst(task, "peak") / median("sizes", "FSDP2 share", "bytes")

    save = "Save, 2 GB"
    load = "Load, 2 GB"
    far_save = "Far S3 save"
    far_load = "Far S3 load"
    yield "Blocking save / `torch.save`", ratio(save, TORCH), "≤ 0.5"
    yield "Blocking save / the fastest peer", ratio(save, *PEERS), "≤ 1"
    yield "Blocking save / raw direct I/O", ratio(save, RAW), "≤ 1.4"
    yield "Its extra memory, MB", lambda: worst(save, "peak") / 1e6, "≤ 300"
    yield "Its extra memory at 8 GB, MB", lambda: worst("Save, 8 GB", "peak") / 1e6, "≤ 300"
    yield "Blocked by a background save / one copy", ratio("Blocked by a later one", COPY), "≤ 1.15"
    yield "The same for the first one", ratio("Blocked by the first background save", COPY), "≤ 1.2"
    yield "Most extra memory over 100 saves / the state", lambda: max(held()) / size(), "≤ 1.1"
    yield "Extra memory at the 100th save / at the 10th", lambda: held()[99] / held()[9], "≤ 1.01"
    yield "Training time lost / DCP's async save", ratio(LOST, list(BACKGROUND)[1]), "≤ 0.5"
    yield "Resume / `torch.load`", ratio(load, TORCH), "≤ 0.5"
    yield "Resume / the fastest peer", ratio(load, *PEERS), "≤ 1.2"
    yield "Its extra memory / the state", lambda: worst(load, "peak") / size(), "≤ 1.1"
    yield "Memory that it keeps / the state", lambda: median(load, OURS, "kept") / size(), "≤ 0.01"
    yield "S3 save / bare `upload_part`", ratio("S3 save, 2 GB", BARE), "≤ 1.2"
    yield "S3 save / s3torchconnector's", ratio("S3 save, 2 GB", "s3torchconnector"), "≤ 1.05"
    cpu = ratio("S3 save, 2 GB", UPLOAD_FILE, quantity="cpu")
    yield "Its CPU / `torch.save` + `upload_file`", cpu, "≤ 0.5"
    yield "Far S3 save throughput / one connection", lambda: speedup(far_save)(), "≥ 8"
    yield "Far S3 resume throughput / one connection", lambda: speedup(far_load)(), "≥ 8"
    yield "Bytes sent, 99% frozen / all", lambda: sent("later saves") / sent("first save"), "≤ 0.05"
    yield "Small tensors: save / `torch.save`", ratio("Save, small tensors", TORCH), "≤ 1"
    yield "Small tensors: resume / `torch.load`", ratio("Load, small tensors", TORCH), "≤ 1"
    small = "Load, small tensors"
    yield "Small tensors: resume / safetensors", ratio(small, "safetensors"), "≤ 1.3"
    yield "Small tensors: save / safetensors", ratio("Save, small tensors", "safetensors"), "≤ 1.3"
    others = {*PEERS} - {"safetensors"}
    yield "Small tensors: resume / the next peer", ratio(small, *others), "≤ 1"
    yield "A million ints: resume / `torch.load`", ratio(bounds.INTS, "torch.load"), "≤ 1.5"
    yield "Save, 8 GB / 0.8 GB", growth("Save"), "≤ 11"
    yield "Resume, 8 GB / 0.8 GB", growth("Load"), "≤ 11"
    yield "Idle `maybe_save`, µs", lambda: median("idle maybe_save", OURS) * 1e6, "≤ 20"
    yield "`ckptmgr ls` of 100 checkpoints, seconds", lambda: median("ls", OURS), "≤ 0.5"
    yield "The same / `import torch`", ratio("ls", "import torch"), "≤ 1"
    yield "Sharded save / DCP's", ratio(sharded.SAVE, sharded.DCP), "≤ 1"
    yield "Sharded resume / DCP's", ratio(sharded.LOAD, sharded.DCP), "≤ 1"
    for what, task in (("save", sharded.SAVE), ("resume", sharded.LOAD)):
        yield f"Extra memory of a sharded {what} / a rank's share", partial(of_share, task), "≤ 1.1"
    yield (
        "Trainer blocked by `async_save` / by its own",
        ratio(trainer.WHOLE, trainer.OWN),
        "≤ 0.33",
    )
    yield "The same with LoRA", ratio(trainer.LORA, trainer.OWN), "≤ 1.5"
    yield (
        "Extra memory of an export from a checkpoint, 3.2 GB / 0.32 GB",
        lambda: worst(serving.LARGE, "peak") / worst(serving.SMALL, "peak"),
        "≤ 1.5",
    )
    yield "Recording a config at a save, ms", lambda: median(serving.CONFIG, OURS) * 1e3, "≤ 1"
    yield (
        "Looking for extras in a Llama of 80 layers, ms",
        lambda: median(extras.LLAMA, OURS) * 1e3,
        "≤ 30",
    )
    yield (
        "The same at 800 layers / at 80",
        lambda: median(extras.TENFOLD, OURS) / median(extras.LLAMA, OURS),
        "≤ 10",
    )
    yield (
        "The same if it refers to a dataset, a logger and its Trainer / if not",
        lambda: median(extras.REFERRING, OURS) / median(extras.LLAMA, OURS),
        "≤ 1.05",
    )
    yield (
        "Its file / the other's",
        lambda: median(extras.REFERRING, OURS, "bytes") / median(extras.LLAMA, OURS, "bytes"),
        "≤ 1",
    )
    young = long_runs.YOUNG
    old = long_runs.OLD
    for policy in long_runs.POLICIES:
        tasks = [long_runs.save_task(policy, count) for count in (old, young)]
        yield (
            f"{tasks[0]} / at {young}",
            lambda t=tasks: median(t[0], OURS) / median(t[1], OURS),
            "≤ 3",
        )
    for task in map(long_runs.resume_task, (young, old)):
        yield f"{task}: requests", partial(median, task, OURS, "requests"), "≤ 20"
        yield "The same for the save after it", partial(median, task, OURS, "first_save"), "≤ 30"


def distributed_targets(results):
    """Yield the same for several ranks."""
    median = results.median
    size = partial(results.median, "sizes", "cluster", "bytes")

    def over_one_link(*row):
        return size() / cluster.LINK_BYTES_PER_S / median(*row)

    def share_of(quantity, *row):
        return median(*row, quantity) / size()

    def megabytes(*row):
        return median(*row, "peak") / 1e6

    for layout in cluster.LAYOUTS:
        save, resume, copy = (
            cluster.task(each, layout, 4) for each in ("Save", "Resume", cluster.SNAPSHOT)
        )
        yield f"{save}: one file / one link", partial(over_one_link, save, cluster.ALL), "≥ 3"
        for name, form in (
            (cluster.ALL, "one file"),
            (cluster.MAIN, "the default"),
            (cluster.SHARDS, "shards"),
        ):
            yield f"{resume}: {form} / one link", partial(over_one_link, resume, name), "≥ 2.8"
            yield (
                "Its bytes downloaded / the state",
                partial(share_of, "received", resume, name),
                "≤ 1.05",
            )
        yield f"{copy}: a rank's extra MB", partial(megabytes, copy, cluster.ALL), "≤ 194"
    for source in bounds.SOURCES:
        yield (
            f"{bounds.IDLE_RANK}, MB: {source}",
            partial(megabytes, bounds.IDLE_RANK, source),
            "≤ 128",
        )
    yield f"{bounds.LIMITED}, MB", partial(megabytes, bounds.LIMITED, OURS), "≤ 300"
    for call in ("save", "resume"):
        for mode, most in (("main", 5), ("all", 7), ("sharded", 7)):
            counts = results.samples[f"rounds of a {call}"][mode]["count"]
            yield f"Rounds of a {call}, {mode}", partial(max, counts), f"≤ {most}"


def buffer_targets(results):
    """Yield the same for arrays, bytes and a replay buffer."""

    def peak(task, kind):
        return results.median(task, kind, "peak")

    def most_mb(task):
        return max(peak(task, kind) for kind in bounds.BUFFERS) / 1e6

    def most_mb_beyond_the_value():
        new = {kind: bounds.BUFFER_BYTES * (kind in bounds.REPLACED) for kind in bounds.BUFFERS}
        return max(peak(bounds.BUFFER_LOAD, kind) - size for kind, size in new.items()) / 1e6

    def growth(action):
        few, many = (bounds.transitions_task(action, count) for count in bounds.TRANSITIONS)
        return results.median(many, OURS) / results.median(few, OURS)

    blocking, background = bounds.BUFFER_SAVES.values()
    yield f"{blocking}: most extra MB", partial(most_mb, blocking), "≤ 128"
    yield (
        f"{background}: most extra memory / the buffer",
        lambda: most_mb(background) * 1e6 / bounds.BUFFER_BYTES,
        "≤ 1.1",
    )
    yield f"{bounds.BUFFER_LOAD}: most extra MB", most_mb_beyond_the_value, "≤ 128"
    for action in ("Save", "Resume"):
        yield f"{action} of ten times the transitions", partial(growth, action), "≤ 13"


def host_targets(results):
    """Yield the same for separate hosts, and for the planners."""
    median = results.median

    def over_dcp(task, name):
        return median(task, name) / median(task, hosts.DCP)

    def over_the_limit(task, name, limit_s):
        """Shards that a rank holds itself show what the disk and the rest of the call take."""
        without_exchange = task.replace("DDP", "FSDP2")
        return (median(task, name) - median(without_exchange, hosts.SHARDS)) / limit_s

    def over_its_share(task, count):
        return median(task, hosts.ALL, "moved") * count / hosts.STATE_BYTES

    for layout, count in itertools.product(hosts.LAYOUTS, hosts.COUNTS):
        for name in (hosts.ALL, hosts.MAIN):
            task = hosts.task(hosts.BLOCKED, layout, count)
            yield f"{task}: {name} / DCP", partial(over_dcp, task, name), "≤ 1.5"
            for action in (hosts.DURABLE, hosts.RESUME):
                task = hosts.task(action, layout, count)
                if limit_s := hosts.limit_s(action, layout, count, name):
                    label = f"{task}: {name}, its exchange / the links' limit"
                    yield label, partial(over_the_limit, task, name, limit_s), "≤ 1.3"
        if layout == "FSDP2":
            task = hosts.task(hosts.DURABLE, layout, count)
            label = f"{task}: a host's traffic / its share"
            yield label, partial(over_its_share, task, count), "≤ 1.25"

    yield (
        "Stock DDP's file beyond its tensors, %",
        lambda: 100 * median(hosts.STOCK_DDP, hosts.MAIN, "overhead"),
        "≤ 0.1",
    )

    def most(ranks, quantity, unit=1):
        return max(median(planning.task(ranks), name, quantity) for name in planning.CASES) / unit

    few, many = planning.RANKS
    yield f"{planning.task(few)}, seconds", partial(most, few, "seconds"), "≤ 2"
    yield "The same, MB", partial(most, few, "peak", 1e6), "≤ 300"
    yield f"{planning.task(many)}, seconds", partial(most, many, "seconds"), "≤ 10"


def targets(results):
    """Yield what is measured, a function that computes it, and the bound that it should meet."""
    yield from local_targets(results)
    yield from distributed_targets(results)
    yield from host_targets(results)
    yield from buffer_targets(results)
