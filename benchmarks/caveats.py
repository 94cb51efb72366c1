"""What the headline figures rest on, from the published experiments."""

from dataclasses import replace

import numpy as np
import pandas as pd

import gemmpick
from gemmpick.autotuner.datasets import DATASETS, REFERENCE_SUITE, read_measurements
from gemmpick.eval.experiment import CUBLAS, Experiment
from gemmpick.eval.scores import score, with_interval
from gemmpick.model.store import load_model

SHORT_US = 30


def mean(ratios):
    return f"{with_interval(ratios, geometric=True)['mean']:.3f}×"


def timer_offset():
    """The suite's own cuBLASLt times come from another timer, in the same order as the experiment's."""
    scores, recorded = score(Experiment(DATASETS / "eval/reference")), pd.read_csv(REFERENCE_SUITE)
    ours, cublas, short = scores.of(scores.subject), scores.of(CUBLAS), recorded["cublas_us"] < SHORT_US
    offset = (cublas["us"] - recorded["cublas_us"])[short].median()
    spaced_offset = (cublas["spaced_us"] - recorded["cublas_spaced_us"])[short].median()
    print(f"our timer reads cuBLASLt {offset:.2f} µs higher back to back, and {spaced_offset:.2f} µs spaced")
    print("  back to back, with that taken from cuBLASLt alone:", mean((cublas["us"] - offset) / ours["us"]))
    both = (cublas["spaced_us"] - spaced_offset) / (ours["spaced_us"] - spaced_offset)
    print("  spaced, with that taken from both:", mean(both))


def held_out():
    experiment, catalogue = Experiment(DATASETS / "eval/held_out"), load_model().catalogue
    scores = score(experiment)
    picks = scores.of(scores.subject)
    late = picks[["problem"]].assign(config=[replace(c, early_launch=False) for c in picks["config"]])
    timed = late.merge(read_measurements([experiment.results], ["trial"]))
    print(
        f"{len(timed)} held-out picks without early_launch, over cuBLASLt:",
        mean(timed["anchor_us"] / timed["us"]),
    )

    predicted = np.array([gemmpick.select(p.m, p.n, p.k).predicted_cublas_us for p in picks["problem"]])
    print(
        f"median error of predicted_cublas_us: {np.abs(predicted / scores.of(CUBLAS)['us'] - 1).median():.1%}"
    )

    pairs = zip(picks["problem"], picks["best_config"], strict=True)
    missed = np.array([best not in catalogue.shortlist(catalogue.range_of(p.m)) for p, best in pairs])
    share = picks["regret"][missed].sum() / picks["regret"].sum()
    print(f"the best is off the shortlist in {missed.mean():.0%} of problems, with {share:.0%} of the regret")
    print(
        "regret by M:",
        *(f"{band}: {r:.1%};" for band, r in picks.groupby("band", sort=False)["regret"].mean().items()),
    )


if __name__ == "__main__":
    timer_offset()
    held_out()
