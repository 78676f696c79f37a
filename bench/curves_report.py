"""Sums up and draws what `curves` measured."""

import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from bench.peers import PEERS

Row = dict[str, Any]

# Kernels that add in any order make plain runs differ too. A wrong dropout mask gives about 1.
NOISE_ALLOWED = 3
SLOWEST_DRAWN = 2  # Slower points sit on the top edge, with their figure.


def report(path: Path) -> bool:
    """Prints the summary, draws the curves beside `path`, and says if all results were right."""
    saved = json.loads(path.read_text())
    rows: list[Row] = saved["rows"]
    models: dict[str, dict[str, Row]] = {row["model"]: {} for row in rows}
    for row in rows:
        models[row["model"]][row["label"]] = row
    summarize(models)
    draw(models, saved["device"], path.with_suffix(".png"))

    wrong = [row for row in rows if is_wrong(row, models[row["model"]]["plain"])]
    for row in wrong:
        print(f"Failed, or other gradients than plain PyTorch's: {row}")
    # A peer may differ in good faith: `save_on_cpu` changes strides, and with them kernels.
    return all(row["label"] in PEERS for row in wrong)


def is_wrong(row: Row, plain: Row) -> bool:
    too_far = not row.get("gradient_error", 0) <= NOISE_ALLOWED * plain["gradient_error"]
    return too_far or "failed" in row or not row.get("identical", True)


def summarize(models: dict[str, dict[str, Row]]) -> None:
    labels = dict.fromkeys(label for rows in models.values() for label in rows)
    print(f"\n{'peak / time':28}", *(f"{name:>14}" for name in models), "  geometric mean")
    for label in labels:
        cells = [rows.get(label, {}) for rows in models.values()]
        if times := [cell["time"] for cell in cells if "time" in cell]:
            shown = (f"{c['peak']:.3f} / {c['time']:.3f}" if "time" in c else "" for c in cells)
            print(
                f"{label:28}", *(f"{cell:>14}" for cell in shown), f"  {geometric_mean(times):.3f}"
            )

    planned = [row for rows in models.values() for row in rows.values() if "predicted_peak" in row]
    if not planned:
        return
    highest = max(row["peak_of_budget"] for row in planned)
    print(f"Highest peak, first steps included: {highest:.4f} of the budget")
    for key in ("predicted_peak", "predicted_time"):
        errors = [row[key] - 1 for row in planned]
        print(f"Error of the {key.replace('_', ' ')}: {min(errors):+.1%} to {max(errors):+.1%}")


def draw(models: dict[str, dict[str, Row]], device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    styles: dict[str, Row] = {
        "lowtide": {"label": "Lowtide", "color": "#0b6bcb", "marker": "o", "linewidth": 2},
        "checkpoint": {"label": "checkpoint every k-th block", "color": "#d9730d", "marker": "s"},
        "selective": {"label": "selective checkpointing", "color": "#8e44ad", "marker": "D"},
        "save_on_cpu": {"label": "save_on_cpu", "color": "#666666", "marker": "^"},
    }
    figure = Figure(figsize=(max(2.7 * len(models), 8), 3.4), layout="constrained")
    panels = figure.subplots(1, len(models), sharey=True, squeeze=False)[0]
    for panel, (name, rows) in zip(panels, models.items(), strict=True):
        for family, style in styles.items():
            points = sorted((r["peak"], r["time"]) for k, r in rows.items() if k.startswith(family))
            if not points:
                continue
            if family == "checkpoint":
                points.append((1, 1))
            peaks, times = [peak for peak, _ in points], [min(t, SLOWEST_DRAWN) for _, t in points]
            panel.plot(peaks, times, markersize=4, **style)
            for peak, time in points:
                if time > SLOWEST_DRAWN:
                    offset = (5, -11 if family == "lowtide" else 2)
                    look = {"textcoords": "offset points", "color": style["color"], "size": "small"}
                    panel.annotate(f"{time:.1f}", (peak, SLOWEST_DRAWN), offset, **look)
        panel.set(title=name, xlim=(0, 1.03), ylim=(0.98, SLOWEST_DRAWN + 0.1))
        panel.set_xticks([0.25, 0.5, 0.75, 1])
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("Step time")
    figure.supxlabel(
        f"Peak memory. Both are ratios to plain PyTorch ({device}).", fontsize="medium"
    )
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    figure.savefig(path, dpi=130)
