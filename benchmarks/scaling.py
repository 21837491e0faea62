"""Whether the settings that win the speed run still win as the model grows: the loss against compute, at three widths.

python benchmarks/scaling.py KYOTO_FOLDER runs/scaling --plot docs/reference/scaling.png

Each series adds one change to the series before it. The runs stay in the second folder, and a finished one is not
trained again, so two machines may share the widths between them. Compute is the arithmetic of the passes and of Muon.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from quality import kyoto_files, measure

from manyheads.checkpoint.run_folder import RunFolder
from manyheads.planner.workload import Workload

BASELINE = Path(__file__).with_suffix(".yaml")
ADAM_RATES = {64: 0.01, 128: 0.008, 256: 0.004}  # by width
MUON_RATE = 0.01  # at a width of 128
HEAD_SIZE = 64
UNIGRAM = "data.vocab_type=unigram"


def series_at(width: int) -> dict[str, list[str]]:
    """Return the overrides of each series at this width, by its name."""
    adam = [
        f"model.d_model={width}",
        f"model.d_ff={width * 7 // 4}",
        f"model.heads={width // HEAD_SIZE}",
        f"optimizer.lr={ADAM_RATES[width]}",
    ]
    muon = [
        *adam,
        "optimizer.name=muon",
        f"optimizer.lr={MUON_RATE * (128 / width) ** 0.5:.2g}",
        "optimizer.warmup_steps=100",
        "optimizer.schedule=linear",
        "optimizer.decay_fraction=0.9",
        "optimizer.groups=[{parts: embeddings, lr_scale: 3, weight_decay: 0.05}]",
    ]
    unigram = [*muon, UNIGRAM]
    short_first = [*unigram, "data.short_first=90000"]
    return {"AdamW": adam, "Muon": muon, "and unigram pieces": unigram, "and short pairs first": short_first}


def teraflop_of(run: RunFolder) -> float:
    """Return the arithmetic of a run's training, in units of 10^12 operations."""
    config = run.read_config()
    workload = Workload.of(config, None)
    whole_weights = workload.whole_share * workload.model.parameter_count()
    update = whole_weights * workload.rule.optimizer.flops(config.model.d_model)
    return config.train.steps * (workload.step_flops + update) / 1e12


def plot(points: dict[str, dict[int, tuple[float, float]]], path: Path) -> None:
    """Draw each series' bits against its compute, with the widths above the first series."""
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for (name, by_width), marker in zip(points.items(), "osD^", strict=True):
        axes.plot(*zip(*by_width.values(), strict=True), marker=marker, label=name)
    for width, point in points["AdamW"].items():
        axes.annotate(f"width {width}", point, xytext=(4, 6), textcoords="offset points")
    axes.set(xscale="log", xlabel="Training compute (TFLOP)", ylabel="Validation loss (bits for a byte)")
    axes.set_xticks([25, 50, 100, 200], labels=["25", "50", "100", "200"])
    axes.minorticks_off()
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kyoto", type=Path, help="the folder with that corpus's train.tsv.xz and valid.tsv.xz")
    parser.add_argument("runs", type=Path, help="a folder in which to keep the runs")
    parser.add_argument("--widths", type=int, nargs="+", choices=ADAM_RATES, default=list(ADAM_RATES))
    parser.add_argument("--plot", type=Path, help="the picture to write")
    options = parser.parse_args()
    print("| Width | Series | TFLOP | Steps | Minutes | BLEU | Loss | Bits for a byte |\n" + "|---" * 8 + "|")
    points: dict[str, dict[int, tuple[float, float]]] = {}
    for width in options.widths:
        for name, overrides in series_at(width).items():
            run = RunFolder(options.runs.absolute() / f"{width}-{name.split()[-1]}")
            data = options.runs.absolute() / ("unigram" if UNIGRAM in overrides else "bpe")
            result = measure(str(BASELINE), [*kyoto_files(options.kyoto), *overrides, f"data.dir={data}"], run)
            points.setdefault(name, {})[width] = (teraflop_of(run), result.bits)
            print(f"| {width} | {name} | {teraflop_of(run):.0f} | {result} |", flush=True)
    if options.plot:
        plot(points, options.plot)


if __name__ == "__main__":
    main()
