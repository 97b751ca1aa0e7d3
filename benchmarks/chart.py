"""Draws the chart that the README shows."""

import statistics

import matplotlib.pyplot as plt

from benchmarks import hosts

TITLES = {
    hosts.task(hosts.BLOCKED, "FSDP2", 4): "FSDP2 on 4 hosts: the pause in training",
    hosts.task(hosts.DURABLE, "FSDP2", 4): "FSDP2 on 4 hosts: until the save is durable",
    "Save, 2 GB": "One process: a durable save of 2 GB",
    "Load, 2 GB": "One process: a load of 2 GB",
    "S3 save, 2 GB": "One process: a save of 2 GB to S3",
}
COLOURS = {"ckptmgr": "#1f6feb", "limit": "#d0d7de"}
PEER_COLOUR = "#8c959f"


def draw(results, path):
    timed = results.timed()
    panels = {title: timed[task] for task, title in TITLES.items() if task in timed}
    if not panels:
        return
    heights = [len(rows) + 1 for rows in panels.values()]
    figure = plt.figure(figsize=(9, 0.3 * sum(heights) + 1))
    grid = figure.add_gridspec(len(heights), 1, height_ratios=heights)
    for cell, (title, rows) in zip(grid, panels.items(), strict=True):
        axis = figure.add_subplot(cell)
        for name, samples in reversed(rows):
            _draw_bar(axis, name, samples["seconds"])
        axis.set_title(f"{title} (seconds: median and range)", loc="left", fontsize=10)
        axis.spines[["top", "right"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(path, dpi=90)


def _draw_bar(axis, name, times):
    middle = statistics.median(times)
    spread = [[middle - min(times)], [max(times) - middle]]
    colour = next((each for start, each in COLOURS.items() if name.startswith(start)), PEER_COLOUR)
    bar = axis.barh(name, middle, xerr=spread, color=colour)
    axis.bar_label(bar, fmt="%.2f", padding=4)
