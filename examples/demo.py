"""Shows that a DDP run killed with SIGKILL ends, bit for bit, as an unbroken run does.

The resumed run then exports its model, and the artifacts are loaded and run.

python examples/demo.py [DIRECTORY_OR_URL]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from sklearn.datasets import load_digits

import ckptmgr

EPOCHS = 30
KILL_AFTER = 12
EXPORT = ["--export", "torchscript", "onnx"]
TRAIN = Path(__file__).with_name("train_digits.py")


def train(directory, *options, kill_after=None):
    """Run the training script under torchrun, and return the epochs that it reported."""
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *launch, str(TRAIN), directory, f"--epochs={EPOCHS}", *options]
    environment = {"OMP_NUM_THREADS": "1", **os.environ}
    epochs = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as job:
        for line in job.stdout:
            if line.startswith("epoch "):
                epochs.append(int(line.split()[1].rstrip(":")))
                if 1 < len(epochs) < EPOCHS and epochs[-1] % 10 != 9 and epochs[-1] != kill_after:
                    continue
            if not line.startswith("ckptmgr: Saved"):
                print("  ", line, end="", flush=True)
            if kill_after in epochs:
                kill(job.pid)
                print("   SIGKILL", flush=True)
                return epochs
    if job.returncode:
        sys.exit(f"Training failed with status {job.returncode}.")
    return epochs


def kill(pid):
    # torchrun gives each worker a session of its own, so its process group would not do.
    launcher = psutil.Process(pid)
    for process in [*launcher.children(recursive=True), launcher]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def leaves(value, path=""):
    """Yield the path and the exact contents of everything in a checkpoint's entry."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from leaves(item, f"{path}/{key}")
    else:
        yield path, value.numpy().tobytes() if isinstance(value, torch.Tensor) else value


def demo(root):
    print("1. An unbroken run on 2 processes")
    train(f"{root}/unbroken")
    print("2. The same run, killed")
    train(f"{root}/killed", *EXPORT, kill_after=KILL_AFTER)
    print("3. The same command again")
    resumed = train(f"{root}/killed", *EXPORT)
    if not resumed or not 0 < resumed[0] < EPOCHS:
        sys.exit("The run did not resume from its middle.")

    print("4. The final checkpoints")
    first, second = (
        ckptmgr.load(f"{root}/{run}/checkpoint-{EPOCHS - 1}.pth") for run in ("unbroken", "killed")
    )
    for key in ("model", "model_ema", "loss_balancer", "optimizer", "lr_scheduler", "scaler"):
        if dict(leaves(first[key])) != dict(leaves(second[key])):
            sys.exit(f"   {key} DIFFERS")
        print(f"   {key}: equal")
    print(f"Resumed at epoch {resumed[0]}, and ended bit for bit as the unbroken run did.")

    print("5. The verified artifacts, on digits that training never saw")
    pixels, digits = (values[1500:] for values in load_digits(return_X_y=True))
    images = (pixels / 16).astype("float32")
    folder = f"{root}/killed/export"
    logits = {
        "TorchScript": ckptmgr.deploy.load(folder, "torchscript")(torch.from_numpy(images))[0],
        "ONNX": ckptmgr.deploy.load(folder, "onnx").run(["logits"], {"images": images})[0],
    }
    for name, scores in logits.items():
        print(f"   {name}: accuracy {(scores.argmax(1).tolist() == digits).mean():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "root", nargs="?", help="where to put the runs; by default, nowhere lasting"
    )
    if root := parser.parse_args().root:
        demo(f"{root.rstrip('/')}/demo-{uuid.uuid4().hex[:8]}")
    else:
        with tempfile.TemporaryDirectory() as root:
            demo(root)
