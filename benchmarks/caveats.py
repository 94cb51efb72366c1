"""Figures from the published experiments that the report does not show."""

from collections import Counter

import numpy as np
import pandas as pd

import gemmpick
from gemmpick.autotuner.datasets import DATASETS, REFERENCE_SUITE, read_measurements
from gemmpick.baselines.cublaslt import DEFAULT_CUBLAS
from gemmpick.eval.experiment import CUBLAS, NVMMH, Experiment
from gemmpick.eval.scores import score, with_interval
from gemmpick.eval.stages import STYLES, fastest
from gemmpick.gemm.bands import BAND_NAMES, band_of

SHORT_US = 30


def mean(ratios):
    return "{mean:.3f}× ({low:.3f}-{high:.3f})".format(**with_interval(ratios, geometric=True))


def default_pick():
    """The pick across all back ends, which was fixed before the screen, in the screen's one round."""
    experiment, cutlass = (
        Experiment(DATASETS / "eval/reference"),
        score(Experiment(DATASETS / "eval/reference_cutlass")),
    )
    screen = read_measurements([experiment.earlier_screen]).dropna(subset="spaced_us")
    picks = experiment.read_proposals()[0].query("method == 'mlp'").merge(screen, on=["problem", "config"])
    cublas = picks[["problem"]].merge(screen[screen["config"] == DEFAULT_CUBLAS])
    assert list(picks["problem"]) == list(cutlass.of(NVMMH)["problem"])
    print(f"{len(picks)} default picks:", dict(Counter(config.backend for config in picks["config"])))
    for style in STYLES:
        ratios = cublas[style] / picks[style]
        bands = np.exp(np.log(ratios).groupby([band_of(p.m) for p in picks["problem"]]).mean())
        print(
            f"  {style} over cuBLASLt: {mean(ratios)};",
            *(f"{BAND_NAMES[i]}: {x:.2f};" for i, x in bands.items()),
        )
        print(f"    {(ratios < 0.95).sum()} below 0.95, and the worst is {ratios.min():.2f}")
        print(
            "    over nvMatmulHeuristics, through cuBLASLt:",
            mean(ratios * cutlass.speedups(NVMMH, style, CUBLAS)),
        )
    best = picks[["problem"]].merge(fastest(screen, "us", 1))
    print(f"  mean regret {(1 - best['us'] / picks['us']).mean():.2%}")
    for style in STYLES:
        print(
            f"  cuBLASLt's {style} in that round over 7 rounds:",
            mean(cublas[style] / cutlass.of(CUBLAS)[style]),
        )


def timer_offset():
    """The suite's own cuBLASLt times come from another timer, in the same order as the experiment's."""
    cublas, recorded = (
        score(Experiment(DATASETS / "eval/reference_cutlass")).of(CUBLAS),
        pd.read_csv(REFERENCE_SUITE),
    )
    for style in STYLES:
        offset = (cublas[style] - recorded[f"cublas_{style}"])[recorded["cublas_us"] < SHORT_US].median()
        print(f"our timer less the suite's, for cuBLASLt's {style}: {offset:.2f} µs")


def cublas_prediction():
    cublas = score(Experiment(DATASETS / "eval/held_out")).of(CUBLAS)
    predicted = np.array([gemmpick.select(p.m, p.n, p.k).predicted_cublas_us for p in cublas["problem"]])
    print(f"median error of predicted_cublas_us: {np.abs(predicted / cublas['us'] - 1).median():.1%}")


if __name__ == "__main__":
    default_pick()
    timer_offset()
    cublas_prediction()
