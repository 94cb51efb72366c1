"""D = A @ B in CUDA Tile, for a of shape (M, K) and b of shape (N, K)."""

import cuda.tile as ct


def product(
    a: ct.Array, b: ct.Array, d: ct.Array, band_rows: int,
    TILE_M: ct.Constant[int], TILE_N: ct.Constant[int], TILE_K: ct.Constant[int], SWAP: ct.Constant[bool],
) -> None:  # fmt: skip
    """TILE_M and TILE_N lie along the problem's M and N. SWAP puts N on wgmma's axis of 64 rows."""
    # Tiles are taken in bands, so that blocks share operands in L2.
    down, right = ct.cdiv(a.shape[0], TILE_M), ct.cdiv(b.shape[0], TILE_N)
    wide = a.shape[0] <= b.shape[0]
    across, along = (down, right) if wide else (right, down)
    width = min(band_rows // TILE_M if wide else band_rows // TILE_N, across)
    first, within = ct.bid(0) // (width * along) * width, ct.bid(0) % (width * along)
    width = min(width, across - first)
    short, long = first + within % width, within // width
    row, column = (short, long) if wide else (long, short)

    ct.grid_dependency_control_wait()
    ct.grid_dependency_control_launch_dependents()
    sums = ct.zeros((TILE_N, TILE_M) if SWAP else (TILE_M, TILE_N), ct.float32)
    for step in range(ct.cdiv(a.shape[1], TILE_K)):
        x = ct.load(a, (row, step), (TILE_M, TILE_K), padding_mode=ct.PaddingMode.ZERO)
        y = ct.load(b, (column, step), (TILE_N, TILE_K), padding_mode=ct.PaddingMode.ZERO)
        sums = ct.mma(y, ct.transpose(x), sums) if SWAP else ct.mma(x, ct.transpose(y), sums)
    ct.store(d, (row, column), (ct.transpose(sums) if SWAP else sums).astype(d.dtype))
