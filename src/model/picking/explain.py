"""Why a pick wins, in hardware terms."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import exp

from ...backends.base import Config
from ...backends.rules import misaligned
from ...gemm.operands import total_bytes
from ...gemm.problem import Problem
from ...gemm.request import Request
from ..features.candidates import Candidates
from ..features.estimates import BOUNDS, Estimator
from ..features.roof import BOOST_OVER_SUSTAINED, DRAM_PEAK_OVER_COPY, roof_of
from ..features.sizes import sizes_of
from ..rankers.base import SPACED
from .answers import Pick
from .selector import Selector

# The estimate's rates for the SM's load path and for L2 are typical ones, which good kernels beat. A limit
# must be one that they do not: these are the ratios that one training timing in a thousand exceeds.
_LOAD_PATH_PEAK, _L2_PEAK = 1.5, 2.15
# For each of BOUNDS. The tensor cores and DRAM have the roofline's rates, which no prediction passes.
_PEAK_OVER_TYPICAL = (BOOST_OVER_SUSTAINED, _LOAD_PATH_PEAK, _L2_PEAK, DRAM_PEAK_OVER_COPY, 1.0)
_CONSIDERED = 40  # more than one kernel has launches


@dataclass(frozen=True, slots=True)
class Account:
    """How one kernel runs the problem."""

    name: str
    config: Config
    predicted_us: float
    predicted_spaced_us: float
    tile: tuple[int, ...]  # along the problem's M and N
    tiles: tuple[int, ...]  # of one product of a batch, or of an average active expert
    k_parts: float
    blocks: int
    usable_sms: int
    waves: int
    wave_fill: float  # the share of the waves' SM slots that have a tile
    padding: float  # the share of the multiplications that fall outside the problem
    smem_bytes: int
    registers_per_thread: int
    blocks_per_sm: int
    l2_read_bytes: int
    dram_read_bytes: int
    bounds_us: dict[str, float]  # the least time that each unit alone would need
    bound: str  # the largest of those
    share_of_bound: float  # that bound's time over the predicted time


@dataclass(frozen=True, slots=True)
class Roofline:
    flops: float
    least_bytes: float  # each operand read once, less the idle experts, and the output written once
    peak_flops_per_us: float
    dram_bytes_per_us: float


@dataclass(frozen=True, slots=True)
class Explanation:
    problem: Problem
    pick: Account
    runner_up: Account | None  # the best other kernel, and not another launch of the same one
    reasons: tuple[str, ...]
    roofline: Roofline
    predicted_cublas_us: float | None
    warnings: tuple[str, ...]
    model: str


def explain_pick(selector: Selector, request: Request) -> Explanation:
    selection = selector.select(replace(request, options=replace(request.options, top_k=_CONSIDERED)))
    other = next((p for p in selection.alternatives if p.config.kernel != selection.best.config.kernel), None)
    pick = _account(selector, request, selection.best)
    runner_up = _account(selector, request, other) if other else None
    reasons = (
        _limit(pick),
        *_assumptions(request.problem, pick),
        *(_advantages(pick, runner_up) if runner_up else ()),
    )
    return Explanation(
        selection.problem,
        pick,
        runner_up,
        reasons,
        _roofline(request),
        selection.predicted_cublas_us,
        selection.warnings,
        selection.model,
    )


def _roofline(request: Request) -> Roofline:
    p, roof = request.problem, roof_of(request.gpu, request.problem.family)
    flops = 2.0 * p.m * p.n * p.k * p.batch
    least_bytes = total_bytes(p.family, p.m, p.n, p.k, sizes_of(p).batch)
    return Roofline(flops, float(least_bytes), roof.flops_per_us, roof.bytes_per_us)


def _account(selector: Selector, request: Request, pick: Pick) -> Account:
    problem = request.problem
    hardware = Candidates([pick.config]).hardware(problem.family)
    estimator = Estimator(hardware, request.gpu, problem.family)
    at = estimator(sizes_of(problem))
    least_us = at.bound_us[:, 0] / _PEAK_OVER_TYPICAL
    # A bound and the time are both estimates. Where they disagree, the ranker's is the better informed.
    bounds_us = {
        name: min(round(us, 2), pick.predicted_us) for name, us in zip(BOUNDS, least_us.tolist(), strict=True)
    }
    bound = BOUNDS[least_us.argmax()]
    useful = at.size_fill.prod().item() * problem.k / (at.k_steps * at.tile_k).item()
    return Account(
        name=pick.name,
        config=pick.config,
        predicted_us=pick.predicted_us,
        predicted_spaced_us=round(exp(selector.log_us([pick.config], problem, request.gpu)[SPACED, 0]), 3),
        tile=tuple(estimator.tile[:, 0].tolist()),
        tiles=tuple(map(round, at.tiles[:, 0].tolist())),
        k_parts=round(at.k_parts.item(), 2),
        blocks=round(at.blocks.item()),
        usable_sms=round(estimator.sms.item()),
        waves=-int(-at.waves.item() // 1),
        wave_fill=round((at.exact_waves / at.waves).item(), 3),
        padding=round(max(1 - useful, 0), 3),
        smem_bytes=hardware.smem_bytes.item(),
        registers_per_thread=hardware.registers.item(),
        blocks_per_sm=round(estimator.blocks_per_sm.item()),
        l2_read_bytes=round(at.l2_bytes.item()),
        dram_read_bytes=round(at.dram_bytes.item()),
        bounds_us=bounds_us,
        bound=bound,
        share_of_bound=round(bounds_us[bound] / pick.predicted_us, 3),
    )


def _limit(pick: Account) -> str:
    limit = (
        f"The nearest limit is {pick.bound}, at an estimated {pick.bounds_us[pick.bound]:.1f} µs: "
        f"{pick.share_of_bound:.0%} of the predicted {pick.predicted_us:.1f} µs."
    )
    return limit + " No unit is near its limit, so start-up and latency set the time." * (
        pick.share_of_bound < 0.5
    )


def _assumptions(problem: Problem, pick: Account) -> Iterator[str]:
    if problem.experts > 1:
        sizes = sizes_of(problem)
        yield (
            f"With even routing, {sizes.batch} of the {problem.experts} experts are expected to be active, "
            f"with about {sizes.m} of the rows each."
        )
    hardware = Candidates([pick.config]).hardware(problem.family)
    if hardware.pads.item() and {"lda", "ldb"} & misaligned(problem).keys():
        yield "Its time includes a first kernel, which copies each misaligned input with padded rows."
    if hardware.cuts_last_wave.item() and pick.k_parts > 1:
        yield f"It fills its last wave by cutting each tile there into {pick.k_parts:.0f} parts of K."


def _advantages(pick: Account, other: Account) -> list[str]:
    lead = (
        other.predicted_us * other.predicted_spaced_us / pick.predicted_us / pick.predicted_spaced_us
    ) ** 0.5 - 1
    eased = [
        name
        for name in BOUNDS
        if pick.bounds_us[name] < 0.95 * other.bounds_us[name] > 0.4 * other.predicted_us
    ]
    found = [
        f"It needs less time from {name}: {pick.bounds_us[name]:.1f} against {other.bounds_us[name]:.1f} µs."
        for name in eased
    ]
    if pick.wave_fill > other.wave_fill + 0.02:
        found.append(f"Its waves are fuller: {pick.wave_fill:.0%} against {other.wave_fill:.0%}.")
    if pick.padding < other.padding - 0.02:
        found.append(f"Less of its work is padding: {pick.padding:.0%} against {other.padding:.0%}.")
    if pick.blocks_per_sm > other.blocks_per_sm:
        found.append(f"An SM holds {pick.blocks_per_sm} of its blocks, so one can start while another runs.")
    return [
        f"It is predicted to lead the runner-up by {lead:.1%}, over both timing styles.",
        *(found or ["The estimates do not separate the two: the lead comes from what the ranker learned."]),
    ]
