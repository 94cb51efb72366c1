"""A round of training data for the shipped model. `gemmpick schedule` runs the plans, on an H100 or an H200.

first DIR    plans that explore kernels of which the model knows little: a registry for each part
plan DB      plans that lean on the model
store DB...  adds the timings to datasets/, for `make model`

`--settings block,int4` keeps a plan to some families.
"""

from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import typer
from gaps import catalogued, gap_plan, usable
from settings import FAMILY_DATA, SETTINGS, SUITES, request_of, setting_of

from gemmpick.api import load_selector
from gemmpick.autotuner.records import OK, SCREEN, SKEWED, SWEEP, launches_per_graph, typical_us
from gemmpick.autotuner.registry import Registry
from gemmpick.autotuner.registry.datasets import EXPERT_SUITES, TRAINING_DATA, export_table, read_measurements
from gemmpick.backends import BACKENDS, can_take
from gemmpick.backends.frames import is_ours
from gemmpick.gemm.errors import InputError
from gemmpick.gemm.gpu import H100_SXM
from gemmpick.gemm.problem import resized
from gemmpick.gemm.request import Options, Request
from gemmpick.model.picking.whole_space import search
from gemmpick.model.predictor import pick_score
from gemmpick.planning.active import active_plan, best_additions
from gemmpick.planning.edges import edge_problems, padded
from gemmpick.planning.exploring import Explorer
from gemmpick.planning.sampling import Pool
from gemmpick.planning.served import is_served
from gemmpick.planning.shape_files import pairs_in
from gemmpick.planning.shapes import training_problems


class Draw(NamedTuple):
    kind: str  # an edge, or `usual`
    count: int
    contenders: int
    odd: bool = False


# For a family of weight 1. Timing a product costs as much as running it 15 times.
LONG = Draw("large", 8, 7), Draw("huge", 1.6, 6), Draw("longest", 0.3, 4)
SHORT = (
    Draw("usual", 70, 18),
    Draw("deep", 26, 16),
    Draw("thin", 18, 14),
    Draw("small", 14, 12),
    Draw("gradient", 20, 12),
    Draw("medium", 14, 12),
    Draw("medium", 12, 6, odd=True),  # for the kernels that copy an unaligned A
)
GENERAL = (
    Draw("usual", 20, 6, odd=True),
    Draw("medium", 8, 4, odd=True),
    Draw("gradient", 3, 3, odd=True),
    Draw("deep", 2, 3, odd=True),
    Draw("thin", 3, 5, odd=True),
    Draw("small", 3, 5, odd=True),
)
# cuBLASLt changes its kernel with the sizes in ways that take many problems to learn. One round is enough.
RIVALS = (
    Draw("medium", 110, 1, odd=True),
    Draw("usual", 50, 1, odd=True),
    Draw("gradient", 14, 1, odd=True),
    Draw("medium", 40, 1),
    Draw("gradient", 30, 1),
)
# These are only scored. Each kernel that is added is timed on about one.
GAPS = Draw("usual", 1000, 0), Draw("medium", 150, 0), Draw("gradient", 80, 0), Draw("last_wave", 50, 0)
PADDED_ONE_IN = 7
# Each family's share of the problems, and of those that TMA cannot load. Others have 0.6 and 0.3.
WEIGHTS = {
    "plain": (3.5, 7),
    "tt": (2.4, 4),
    "nt": (2.4, 4),
    "nn": (1, 1),
    "bias": (1.2, 1.2),
    "bias_tt": (0.9, 0.5),
    "fp8": (0.9, 0.3),
    "fp8_fast": (0.9, 0.3),
    "fp32": (0.9, 0.4),
    "batched": (1, 0.5),
}
FAST, ANY = "cuda", "triton"
SERVED = (Draw("usual", 150, 18),)  # in place of the above, in the families of language models


class Share(NamedTuple):
    """One family's share of a first round."""

    setting: str
    problems: int
    kernels: int
    kind: str = "family"  # or the kernels that pad odd rows, or that cut their last wave


# A family that is left out borrows the nearest catalogue.
FIRST_ROUND = {
    "dense": (
        Share("plain", 170, 100, "odd"), Share("tt", 120, 70, "odd"), Share("nt", 120, 70, "odd"),
        Share("nn", 50, 30, "odd"), Share("bias", 40, 24, "odd"), Share("fp32", 30, 20, "odd"),
        Share("fp8", 30, 20, "odd"),
        Share("plain", 150, 40, "waves"), Share("nt", 190, 40, "waves"), Share("tt", 90, 30, "waves"),
        Share("nn", 40, 20, "waves"),
        Share("fp32_tt", 110, 70), Share("fp32_nt", 110, 70), Share("fp32_nn", 70, 50),
    ),
    "fused": (
        Share("swiglu", 200, 160), Share("residual_norm", 130, 100), Share("rms", 100, 90),
        Share("rms_swiglu", 110, 70), Share("fp8_row_swiglu", 80, 60),
        Share("wide_nt_residual", 110, 70), Share("wide", 60, 50), Share("e5m2", 20, 24),
    ),
    "experts": (
        Share("block", 380, 300), Share("block_swiglu", 110, 100), Share("experts", 220, 180),
        Share("experts_gate_up", 150, 110), Share("experts_block", 220, 180),
        Share("experts_block_gate_up", 130, 100), Share("experts_tt", 60, 50), Share("experts_row", 60, 50),
    ),
    "weights": (
        Share("int4", 380, 300), Share("int4_swiglu", 100, 100), Share("int4_zeros", 90, 60),
        Share("int4_g32", 60, 50), Share("mxfp4", 50, 40), Share("experts_int4", 200, 180),
        Share("experts_int4_gate_up", 90, 80), Share("experts_mxfp4", 110, 110),
        Share("experts_mxfp4_gate_up", 90, 80),
    ),
}  # fmt: skip
# For each kind of share: its contenders on a problem, and the weight of each draw.
MIXES = {
    "family": (24, {"usual": 0.7, "gradient": 0.15, "medium": 0.1, "deep": 0.05}),
    "odd": (14, {"usual": 0.55, "medium": 0.2, "gradient": 0.07, "deep": 0.06, "thin": 0.06, "small": 0.06}),
    "waves": (12, {"last_wave": 0.4, "gradient": 0.25, "usual": 0.15, "medium": 0.1, "deep": 0.1}),
}
SKEWED_ONE_IN = 3
PARTS, ALL = list(FIRST_ROUND), ",".join(SETTINGS)

app = typer.Typer(help=__doc__)


def drawn(family, draw, weight, random, excluded):
    count, seed = int(draw.count * weight + random.random()), int(random.integers(2**30))
    if draw.kind == "usual":
        return training_problems(family, count, seed, excluded, draw.odd)
    return edge_problems(family, draw.kind, count, seed, excluded, draw.odd)


def aligned(problem):
    """Where M is the pitch of A, most random values of it would admit only the kernels that copy A."""
    step = 8 if problem.layout[0] == "N" else 1
    return resized(problem, problem.m + -problem.m % step, problem.n, problem.k)


def planned(selector, backend, contenders, size, random):
    """The pool has the best of the family's kernels, of the plain family's, and of the whole space."""
    problems = [p for p in contenders if can_take(backend, p) and not BACKENDS[backend].needs_padding(p)]
    if not problems:
        return {}
    family, predictor = problems[0].family, selector.model.predictor
    problems = [problems[index] for index in random.permutation(len(problems))]
    offered = list(chain(*catalogued(selector, backend, family)))

    def score(given):
        return pick_score(predictor.log_us(given))

    for problem in problems[: size // 3]:
        offered += search(backend, problem, H100_SXM, score, 12, cuts=predictor.has_seen("cuts_last_wave"))
    offered = usable(backend, offered, family)
    pool = Pool(
        best_additions(predictor, offered, problems[: 2 * size], (), size, H100_SXM), H100_SXM, family
    )
    return {
        problem: active_plan(predictor, [problem], pool, (), contenders[problem], None, random)[problem]
        for problem in problems
    }


def picks(selector, problems, backends=(FAST, ANY), count=1):
    """Each problem's pick, so that the gain over cuBLASLt is measured where it is promised."""
    options = Options(backends=backends, top_k=count)
    answers = selector.select_many([Request(problem, H100_SXM, options) for problem in problems])
    answers = (each for each in answers if not isinstance(each, InputError))
    return {each.problem: [pick.config for pick in (each.best, *each.alternatives)] for each in answers}


def add_plan(db, tag, items, protocol):
    with Registry(db, create=True) as registry:
        registry.add_plan(tag, items, protocol)
    print(tag, len(items), flush=True)


def with_protocols(kind, setting, seed, items):
    """As plans, by tag and protocol. Some of the problems with experts get skewed routing."""
    skewed = {problem: items[problem] for problem in [p for p in items if p.experts > 1][::SKEWED_ONE_IN]}
    even = {problem: configs for problem, configs in items.items() if problem not in skewed}
    plans = {(f"skewed-{setting}-{seed}", SKEWED): skewed, (f"{kind}-{setting}-{seed}", SWEEP): even}
    return {key: each for key, each in plans.items() if each}


def named(settings):
    if unknown := set(settings.split(",")) - set(SETTINGS):
        raise typer.BadParameter(f"settings.py has no {', '.join(sorted(unknown))}")
    return settings.split(",")


def held_out(family):
    return pairs_in([*SUITES, *(sorted(EXPERT_SUITES.glob("*.csv")) if family.grouped else ())])


def items_of(table):
    skewed = table["protocol"].str.startswith(SKEWED.kind)
    return zip(table["gpu"], table["problem"], table["config"], skewed, strict=True)


def explored(selector, share, scale, random):
    family, (contenders, mix) = request_of(share.setting).problem.family, MIXES[share.kind]
    draws = [
        Draw(*each, contenders, share.kind == "odd")
        for each in ({"usual": 1} if is_served(family) else mix).items()
    ]
    excluded = held_out(family)
    problems = [p for draw in draws for p in drawn(family, draw, share.problems * scale, random, excluded)]
    problems = [
        p for p in problems if can_take(FAST, p) and BACKENDS[FAST].needs_padding(p) == (share.kind == "odd")
    ]
    problems = [problems[index] for index in random.permutation(len(problems))]
    if not problems:
        return {}
    only = {"cuts_last_wave": 1} if share.kind == "waves" else {}
    items = Explorer(selector, H100_SXM, FAST, problems, only).plan(
        max(round(share.kernels * scale), 3), contenders, random
    )
    for problem, rivals in picks(selector, problems if only else [], (FAST,), 2).items():
        items[problem] = list(dict.fromkeys([*items[problem], *rivals]))
    return items


def expected_s(problem, contenders):
    """A guess at the timer's time. It takes about 300 timings a second of short products."""
    launches = launches_per_graph(problem)
    making_s = 0.01 + 2e-4 * min(problem.experts, problem.m) + launches * problem.operand_bytes / 5e11
    return making_s + (contenders + 1) * (1.6e-3 + 6.5e-6 * launches * typical_us(problem))


@app.command()
def first(folder: Path, seed: int = 0, scale: float = 1.0, parts: str = ",".join(PARTS), settings: str = ALL):
    selector, wanted = load_selector(), named(settings)
    for part in parts.split(","):
        if part not in PARTS:
            raise typer.BadParameter(f"{part} is not one of {', '.join(PARTS)}")
        if (db := folder / f"{part}.db").exists():
            raise typer.BadParameter(f"{db} exists, and new plans would add to its own")
        plans = {}
        for index, share in enumerate(FIRST_ROUND[part]):
            if share.setting in wanted:
                random = np.random.default_rng([seed, PARTS.index(part), index])
                plans |= with_protocols(
                    share.kind, share.setting, seed, explored(selector, share, scale, random)
                )
        for (tag, protocol), items in plans.items():
            if items:
                add_plan(db, tag, items, protocol)
        work = [each for items in plans.values() for each in items.items()]
        kernels = {(config.kernel, problem.family) for problem, configs in work for config in configs}
        timings, seconds = (
            sum(len(each) for _, each in work),
            sum(expected_s(p, len(each)) for p, each in work),
        )
        print(f"{db}: {timings} timings, {len(kernels)} kernels, {len(work)} problems, about {seconds:.0f} s")


@app.command()
def plan(
    db: Path,
    seed: int = 0,
    scale: float = 1.0,
    parts: str = "long,short,gaps,odd,rivals",
    settings: str = ALL,
):
    selector, wanted = load_selector(), named(settings)
    for index, name in enumerate(SETTINGS):
        request, random = request_of(name), np.random.default_rng([seed, index])
        if request.gpu != H100_SXM or name not in wanted:
            continue
        family, (weight, odd_weight) = request.problem.family, WEIGHTS.get(name, (0.6, 0.3))
        excluded, fast = held_out(family), FAST if selector.sources.has_measured(family, FAST) else ANY
        if fast == ANY and not (
            can_take(ANY, request.problem) and selector.sources.has_measured(family, ANY)
        ):
            continue
        known = {
            "long": (LONG[: 1 if family.batched or fast == ANY else 3], weight, fast, 6 + 12 * weight),
            "short": (SERVED if is_served(family) else SHORT, weight, fast, (40 + 130 * weight) * scale),
            "odd": (GENERAL, odd_weight, ANY, 4 + 4 * odd_weight),
        }
        for part in parts.split(","):
            if is_served(family) and part not in ("short", "gaps"):
                continue
            if part == "gaps":
                draws = GAPS[: 1 if is_served(family) else None]
                problems = [p for draw in draws for p in drawn(family, draw, scale, random, excluded)]
                problems = [problems[index] for index in random.permutation(len(problems))]
                problems = [*map(aligned, problems[::2]), *problems[1::2]]
                problems = [p for p in problems if can_take(FAST, p) and not BACKENDS[FAST].needs_padding(p)]
                items = gap_plan(selector, FAST, problems, round((80 + 90 * weight) * scale), random)
                add_plan(db, f"{part}-{name}-{seed}", items, SWEEP)
                continue
            if part == "rivals":
                share = 2 if fast == ANY else min(odd_weight, 4)
                draws = [each for each in RIVALS if not each.odd or fast != ANY]
                problems = [p for draw in draws for p in drawn(family, draw, share, random, excluded)]
                problems += map(padded, problems[::PADDED_ONE_IN] if fast != ANY else ())
                add_plan(db, f"{part}-{name}-{seed}", picks(selector, problems), SCREEN)
                continue
            draws, share, backend, size = known[part]
            slow = backend == ANY and part != "odd"  # it has few kernels, and they take long
            contenders = {
                problem: min(draw.contenders, 5) if slow else draw.contenders
                for draw in draws
                for problem in drawn(family, draw, scale * share / (1 + slow), random, excluded)
            }
            items = planned(selector, backend, contenders, 8 if slow else round(size), random)
            for (tag, protocol), each in with_protocols(part, name, seed, items).items():
                add_plan(db, tag, each, protocol)


@app.command()
def store(dbs: list[Path], name: str = typer.Option(help="Of the plain family's new file.")):
    """A new timing replaces a stored one of the same item. Kernels that spilled registers are left out."""
    table, spilled = read_measurements(dbs), set()
    for db in dbs:
        with Registry(db) as registry:
            spilled |= set(
                map(tuple, registry.builds().query("spill_bytes > 0")[["kernel", "family"]].values)
            )
    units = zip(table["config"], table["problem"], strict=True)
    table = table[[(config.kernel.name, problem.family.name) not in spilled for config, problem in units]]
    folders = [
        setting_of(gpu, problem.family) for gpu, problem in zip(table["gpu"], table["problem"], strict=True)
    ]
    for each, rows in table.groupby(np.array(folders)):
        path = TRAINING_DATA / f"{name}.parquet" if each == "plain" else FAMILY_DATA / each / "train.parquet"
        path.parent.mkdir(exist_ok=True)
        if path.exists():
            old, new = read_measurements([path]), set(items_of(rows[rows["status"] == OK]))
            replaced = np.array([item in new for item in items_of(old)]) & is_ours(old)
            rows = pd.concat([old[~replaced], rows])
        export_table(rows, path)


if __name__ == "__main__":
    app()
