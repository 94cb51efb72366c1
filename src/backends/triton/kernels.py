"""D = A @ B in Triton. A_ROW_MAJOR and B_ROW_MAJOR give the layout, and D is row-major."""

import triton
import triton.language as tl


@triton.jit
def tile_at(
    index: tl.int32, m: tl.int32, n: tl.int32, band_rows: tl.int32, TILE_M: tl.constexpr, TILE_N: tl.constexpr
) -> tuple:
    """A tile's first row and column. Tiles are taken in bands, so that blocks share operands in L2."""
    down, right = (m - 1) // TILE_M + 1, (n - 1) // TILE_N + 1
    across, along = tl.where(m <= n, down, right), tl.where(m <= n, right, down)
    width = tl.minimum(tl.where(m <= n, band_rows // TILE_M, band_rows // TILE_N), across)
    first, within = index // (width * along) * width, index % (width * along)
    width = tl.minimum(width, across - first)
    short, long = first + within % width, within // width
    return tl.where(m <= n, short, long) * TILE_M, tl.where(m <= n, long, short) * TILE_N


@triton.jit
def finish(
    sums: tl.tensor, bias: tl.tensor, columns: tl.tensor, n: tl.int32,
    BIAS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if BIAS:
        sums += tl.load(bias + columns, columns < n, 0.0).to(tl.float32)[None, :]
    if ACTIVATION == "relu":
        sums = tl.where(sums < 0, 0.0, sums)
    if ACTIVATION == "silu":
        sums *= tl.sigmoid(sums)
    if ACTIVATION == "gelu":  # the tanh form, as in cuBLASLt
        sums *= tl.sigmoid(sums * (1.5957691 + 0.0713548 * sums * sums))
    return sums


@triton.jit
def follow_earlier_kernels(DEPENDENT: tl.constexpr, RELEASES: tl.constexpr) -> None:
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
    if DEPENDENT and RELEASES:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def promised(value: tl.int32, ALIGNED: tl.constexpr, STEP: tl.constexpr) -> tl.int32:
    """The same value, which the compiler now knows to be whole 16 bytes. It needs that to pipeline loads."""
    if ALIGNED:
        value = value // STEP * STEP
    return value


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    """The tensor cores would cut fp32 short to TF32, and so make every product a little too small."""
    if x.dtype == tl.float32:
        x = tl.inline_asm_elementwise("cvt.rn.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return x


@triton.jit
def masked_tile(
    index: tl.int32, a: tl.tensor, b: tl.tensor, d: tl.tensor, addend: tl.tensor,
    m: tl.int32, n: tl.int32, k: tl.int32, band_rows: tl.int32, lda: tl.int32, ldb: tl.int32, ldd: tl.int32,
    alpha: tl.float32, beta: tl.float32, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
    A_ROW_MAJOR: tl.constexpr, B_ROW_MAJOR: tl.constexpr, DEPENDENT: tl.constexpr,
    BIAS: tl.constexpr, ACTIVATION: tl.constexpr, RESIDUAL: tl.constexpr,
    ALIGNED_INPUTS: tl.constexpr, ALIGNED_OUTPUT: tl.constexpr, BATCHED: tl.constexpr, LOOPED: tl.constexpr,
) -> None:  # fmt: skip
    """One tile, on any sizes and strides. Sizes have 32 bits and offsets 64. `addend` is the bias, or C."""
    STEP: tl.constexpr = 128 // a.dtype.element_ty.primitive_bitwidth
    if BATCHED:
        matrix_tiles = ((m - 1) // TILE_M + 1) * ((n - 1) // TILE_N + 1)
        matrix, index = (index // matrix_tiles).to(tl.int64), index % matrix_tiles
    row, column = tile_at(index, m, n, band_rows, TILE_M, TILE_N)
    rows, columns, depths = row + tl.arange(0, TILE_M), column + tl.arange(0, TILE_N), tl.arange(0, TILE_K)
    a_pitch = promised(lda, ALIGNED_INPUTS, STEP).to(tl.int64)
    b_pitch = promised(ldb, ALIGNED_INPUTS, STEP).to(tl.int64)
    if BATCHED:
        a += matrix * (m if A_ROW_MAJOR else k) * a_pitch
        b += matrix * (k if B_ROW_MAJOR else n) * b_pitch
    if A_ROW_MAJOR:
        a_tile, a_step = a + rows[:, None] * a_pitch + depths[None, :], TILE_K
    else:
        a_tile, a_step = a + rows[:, None] + depths[None, :] * a_pitch, TILE_K * a_pitch
    if B_ROW_MAJOR:
        b_tile, b_step = b + depths[:, None] * b_pitch + columns[None, :], TILE_K * b_pitch
    else:
        b_tile, b_step = b + depths[:, None] + columns[None, :] * b_pitch, TILE_K
    real_rows = rows[:, None] < promised(m, ALIGNED_INPUTS and not A_ROW_MAJOR, STEP)
    real_columns = columns[None, :] < promised(n, ALIGNED_INPUTS and B_ROW_MAJOR, STEP)
    depth = promised(k, ALIGNED_INPUTS and (A_ROW_MAJOR or not B_ROW_MAJOR), STEP)

    follow_earlier_kernels(DEPENDENT, not LOOPED)
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range((k - 1) // TILE_K + 1):
        real_depths = depths < depth - step * TILE_K
        x = tl.load(a_tile, real_rows & real_depths[None, :], 0.0)
        y = tl.load(b_tile, real_depths[:, None] & real_columns, 0.0)
        sums = tl.dot(rounded(x), rounded(y), sums)
        a_tile += a_step
        b_tile += b_step
    d_pitch = promised(ldd, ALIGNED_OUTPUT, STEP).to(tl.int64)
    lines = (matrix * m + rows[:, None] if BATCHED else rows[:, None]) * d_pitch
    d_tile = d + lines + columns[None, :]
    inside = (rows[:, None] < m) & (columns[None, :] < promised(n, ALIGNED_OUTPUT, STEP))
    if RESIDUAL:  # as in BLAS, C may hold anything when beta is 0
        c = tl.load(addend + lines + columns[None, :], inside & (beta != 0), 0.0)
        sums = tl.fma(c.to(tl.float32), beta, alpha * sums)
    tl.store(d_tile, finish(sums, addend, columns, n, BIAS, ACTIVATION).to(d.dtype.element_ty), inside)


@triton.jit
def masked(
    a: tl.tensor, b: tl.tensor, d: tl.tensor, addend: tl.tensor,
    m: tl.int32, n: tl.int32, k: tl.int32, band_rows: tl.int32, lda: tl.int32, ldb: tl.int32, ldd: tl.int32,
    tiles: tl.int32, alpha: tl.float32, beta: tl.float32,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
    A_ROW_MAJOR: tl.constexpr, B_ROW_MAJOR: tl.constexpr, DEPENDENT: tl.constexpr,
    BIAS: tl.constexpr, ACTIVATION: tl.constexpr, RESIDUAL: tl.constexpr,
    ALIGNED_INPUTS: tl.constexpr, ALIGNED_OUTPUT: tl.constexpr, BATCHED: tl.constexpr, LOOPED: tl.constexpr,
) -> None:  # fmt: skip
    """One tile for each block or, to keep to a budget of SMs, a loop over the tiles."""
    first = tl.program_id(0)
    for turn in range((tiles - 1 - first) // tl.num_programs(0) + 1 if LOOPED else 1):
        masked_tile(
            first + turn * tl.num_programs(0), a, b, d, addend, m, n, k, band_rows, lda, ldb, ldd,
            alpha, beta, TILE_M, TILE_N, TILE_K, A_ROW_MAJOR, B_ROW_MAJOR, DEPENDENT,
            BIAS, ACTIVATION, RESIDUAL, ALIGNED_INPUTS, ALIGNED_OUTPUT, BATCHED, LOOPED,
        )  # fmt: skip


@triton.jit
def persistent(
    a: tl.tensor_descriptor, b: tl.tensor_descriptor, d: tl.tensor_descriptor, bias: tl.tensor,
    m: tl.int32, n: tl.int32, k: tl.int32, band_rows: tl.int32,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
    A_ROW_MAJOR: tl.constexpr, B_ROW_MAJOR: tl.constexpr, DEPENDENT: tl.constexpr,
    BIAS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """One block for each SM, which loads its next tile while it stores one. TMA clips at the edges."""
    tiles = ((m - 1) // TILE_M + 1) * ((n - 1) // TILE_N + 1)
    follow_earlier_kernels(DEPENDENT, True)
    stored = tl.program_id(0) - tl.num_programs(0)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = tile_at(index, m, n, band_rows, TILE_M, TILE_N)
        sums = tl.zeros((TILE_M, TILE_N), tl.float32)
        for step in range((k - 1) // TILE_K + 1):
            x = a.load([row, step * TILE_K]) if A_ROW_MAJOR else a.load([step * TILE_K, row]).T
            y = b.load([step * TILE_K, column]) if B_ROW_MAJOR else b.load([column, step * TILE_K]).T
            sums = tl.dot(x, y, sums)
        # The loads run tiles ahead of the store. A count of its own keeps their values out of the pipeline.
        stored += tl.num_programs(0)
        row, column = tile_at(stored, m, n, band_rows, TILE_M, TILE_N)
        columns = column + tl.arange(0, TILE_N)
        d.store([row, column], finish(sums, bias, columns, n, BIAS, ACTIVATION).to(d.dtype))
