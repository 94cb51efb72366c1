"""From a feature table to a model."""

import hashlib
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, replace
from itertools import compress

import numpy as np
import pandas as pd

from ...gemm.errors import GemmpickError, InputError
from ...gemm.gpu import gpu_named
from ..catalogue import Catalogue, Setting
from ..features.candidates import Candidates
from ..features.extractor import FEATURE_SETS, PROBLEM_FEATURES
from ..model import Model, ProblemPredictor
from ..picking.sources import timed_as
from ..predictor import Predictor, guarded_score
from ..rankers.base import BACK_TO_BACK, Examples, Ranker, Recipe
from ..rankers.mlp import fit_mlp
from ..rankers.network import Network, fit_ridge
from ..rankers.trees import fit_trees
from .catalogues import choose_catalogue
from .metrics import selection_quality
from .scouting import fit_scout
from .table import data_hash, features_in, settings_in, timed_rows, to_examples

TRAINERS: dict[str, tuple[Callable[[Examples, Recipe, Ranker | None], Ranker], tuple[str, ...]]] = {
    "xgb": (fit_trees, ("mse", "pairwise", "ndcg")),
    "mlp": (fit_mlp, ("mse", "ranknet", "lambdarank")),
    "ridge": (fit_ridge, ("mse",)),
}
# cuBLASLt's time has one example for each problem, so its network is small and sees them many times.
_CUBLAS_HIDDEN, _CUBLAS_EPOCHS, _CUBLAS_REGULARISATION = (192, 128), 5, 6.0
_SCOUT_EPOCHS = 0.45  # both counts of epochs are for each of the ranker's


def split_by_pair(table: pd.DataFrame, share: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Training and validation rows. A hash of (N, K) decides, so a pair keeps its side as data is added."""
    codes, problems = pd.factorize(table["problem"])
    held = np.array([zlib.crc32(f"{p.n},{p.k}".encode()) < share * 2**32 for p in problems], dtype=bool)[
        codes
    ]
    return table[~held], table[held]


def ranker_for(loss: str) -> str:
    """The first ranker that has the loss."""
    return next((name for name, (_, losses) in TRAINERS.items() if loss in losses), Recipe().ranker)


def check_recipe(recipe: Recipe) -> None:
    def require(option: str, value: str, names: Collection[str]) -> None:
        if value not in names:
            raise InputError(option, f"must be one of {', '.join(names)} here, not {value!r}")

    require("--ranker", recipe.ranker, TRAINERS)
    require("--loss", recipe.loss, TRAINERS[recipe.ranker][1])
    require("--feature-set", recipe.feature_set, FEATURE_SETS)


def _fit(
    examples: Examples, features: tuple[str, ...], recipe: Recipe, initial: Predictor | None
) -> Predictor:
    limits, start = examples.limits, None
    if initial:
        earlier, start = initial.limits, initial.ranker
        limits = np.array([np.minimum(limits[0], earlier[0]), np.maximum(limits[1], earlier[1])])
        if isinstance(start, Network):  # a feature that never varied has only its random first weights
            start = start.blind_to((earlier[0] == earlier[1]).ravel())
    return Predictor(TRAINERS[recipe.ranker][0](examples, recipe, start), features, limits)


def fit_predictor(timed: pd.DataFrame, recipe: Recipe, initial: Model | None = None) -> Predictor:
    """A fine-tuned ranker keeps the features of the one that it starts from."""
    if initial and recipe.ranker == "ridge":
        raise InputError("--init-model", "ridge is solved exactly, so it has nothing to fine-tune")
    was = initial.training["recipe"] if initial else asdict(recipe)
    if (was["ranker"], was["feature_set"]) != (recipe.ranker, recipe.feature_set):
        raise InputError("--init-model", f"needs --ranker {was['ranker']} --feature-set {was['feature_set']}")
    features = initial.predictor.features if initial else FEATURE_SETS[recipe.feature_set]
    return _fit(to_examples(timed, features), features, recipe, initial.predictor if initial else None)


def fit_cublas(timed: pd.DataFrame, recipe: Recipe, initial: Model | None = None) -> ProblemPredictor | None:
    """A ranker of the same kind predicts cuBLASLt's time from the problem alone."""
    earlier = initial.cublas if initial and isinstance(initial.cublas, Predictor) else None
    if (timed := timed[timed["cublas_us"].notna()].drop_duplicates("group")).empty:
        return earlier
    names, matrix, log_estimate, _ = features_in(timed, earlier.features if earlier else PROBLEM_FEATURES)
    log_us = np.log(timed[["cublas_us", "cublas_us"]].to_numpy(float))
    examples = Examples(matrix.T, log_estimate, log_us, np.zeros(len(timed), int), np.ones(len(timed)))
    recipe = replace(
        recipe,
        loss="mse",
        hidden=_CUBLAS_HIDDEN,
        epochs=recipe.epochs * (1 if earlier else _CUBLAS_EPOCHS),
        members=1,
        regularisation=_CUBLAS_REGULARISATION,
        trees=max(recipe.trees // 4, 1),
    )
    return _fit(examples, names, recipe, earlier)


def assess(predictor: Predictor, timed: pd.DataFrame) -> dict[str, float]:
    """Picks as /select does, and scores back to back."""
    examples, log_us = to_examples(timed, ()), predictor.log_us(features_in(timed))
    us = np.exp(examples.log_us[:, BACK_TO_BACK])
    lengths = np.diff(examples.starts, append=len(us))
    least = np.minimum.reduceat(log_us[BACK_TO_BACK], examples.starts).repeat(lengths)
    return selection_quality(guarded_score(log_us, least), np.exp(log_us[BACK_TO_BACK]), us, examples.starts)


def _same_kernels(one: Setting, other: Setting) -> bool:
    """A kernel that is right on one Hopper GPU is right on all, but a budget of SMs needs its own."""
    budgets = (bool(gpu_named(each.gpu).sm_budget) for each in (one, other))
    return timed_as(one.family) == timed_as(other.family) and len(set(budgets)) == 1


def earlier_catalogue(initial: Model | None, setting: Setting) -> Catalogue | None:
    """The one whose kernels are known to be right in this setting."""
    catalogues = initial.catalogues if initial else {}
    alike = [each for each in catalogues if _same_kernels(each, setting)]
    return catalogues[setting if setting in alike else alike[0]] if alike else None


def choose_catalogues(
    table: pd.DataFrame, predictor: Predictor, initial: Model | None
) -> dict[Setting, Catalogue]:
    rows, has_time, catalogues = settings_in(table), table["us"].notna().to_numpy(), {}
    for setting in sorted(rows, key=lambda each: -len(rows[each])):
        if has_time[rows[setting]].any():
            evidence = table.iloc[
                np.concatenate([rows[each] for each in rows if _same_kernels(each, setting)])
            ]
            catalogues[setting] = choose_catalogue(
                evidence, setting, predictor, earlier_catalogue(initial, setting)
            )
    return catalogues


def _padding_backends(catalogues: Mapping[Setting, Catalogue]) -> list[str]:
    """Those with a kernel that pads in some catalogue. A pick should not have to read them all for that."""
    names: set[str] = set()
    for setting, catalogue in catalogues.items():
        pads = Candidates(catalogue.configs).hardware(setting.family).pads
        names.update(config.backend for config in compress(catalogue.configs, pads))
    return sorted(names)


def train(
    table: pd.DataFrame, recipe: Recipe, validation_share: float, initial: Model | None = None
) -> Model:
    check_recipe(recipe)
    seen = table[table["split"] == "train"]
    fitted, validation = split_by_pair(seen, validation_share)
    if (timed := timed_rows(fitted)).empty:
        raise GemmpickError("no timed rows are left to train on: measure more, or lower --val-frac")
    predictor = fit_predictor(timed, recipe, initial)
    splits = {
        "train": timed,
        "validation": timed_rows(validation),
        "eval": timed_rows(table[table["split"] == "eval"]),
    }
    problems = seen["problem"].unique()
    sizes = [(problem.m, problem.n, problem.k) for problem in problems]
    earlier_pairs = map(tuple, initial.training.get("expert_pairs", ())) if initial else ()
    # A failure counts against a kernel on whichever side of the split it happened.
    evidence = pd.concat([fitted, validation[validation["faulty"]]]).filter(regex="^(?!x_)")
    catalogues = choose_catalogues(evidence, predictor, initial)
    weights = hashlib.sha256(b"".join(values.tobytes() for values in predictor.ranker.arrays.values()))
    model = Model(
        name=f"{recipe.ranker}-{next(iter(catalogues)).gpu}-{weights.hexdigest()[:8]}",
        data_hash=data_hash(to_examples(timed, ())),
        sizes=np.unique(np.concatenate([sizes, initial.sizes]) if initial else sizes, axis=0),
        predictor=predictor,
        scout=None,
        cublas=fit_cublas(timed, recipe, initial),
        catalogues=catalogues,
        training={
            "recipe": asdict(recipe),
            "validation_share": validation_share,
            "rows": len(timed),
            "largest_batch": max(problem.batch for problem in problems),
            "padding_backends": _padding_backends(catalogues),
            "expert_pairs": sorted({*earlier_pairs, *((p.n, p.k) for p in problems if p.experts > 1)}),
            "initial_model": initial.name if initial else None,
            "quality": {name: assess(predictor, rows) for name, rows in splits.items() if len(rows)},
        },
    )
    if recipe.ranker != "mlp":  # the scout needs torch, and those rankers do not
        return model
    epochs = max(round(_SCOUT_EPOCHS * recipe.epochs), 1)
    return replace(model, scout=fit_scout(model, epochs, recipe.seed, initial.scout if initial else None))
