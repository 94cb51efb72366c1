// The fp8 tensor cores add with fewer bits than fp32 has. Without fast_accum they sum only one box of K, and
// the threads add these partial sums, each times its block scales.
//
// Meanwhile that warpgroup starts no wgmma, so every instruction between two of them counts. Addresses are
// worked out once and pinned: short of registers, the compiler would work them out again for each stage.
namespace gemmpick {

// Swapped tiles gain nothing by pins, and would have fewer blocks on an SM.
DEVICE void hold(u32& value) {
  if constexpr (!kSwap) pin(value);
}

// What a consumer needs to read the ring of stages, and to free them.
struct Reader {
  Smem smem;
  Operands first;
  u32 row, row_scale, empty, frees = lane() < kClusterM + kClusterN - 1;

  DEVICE Reader(const Smem& smem, const Block& block, u32 first_row)
      : smem(smem), first(smem, 0, first_row), empty(smem.empty(0)) {
    row = first_row + threadIdx.x / 32 % 4 * 16, row_scale = 4 * (row + lane() / 4);
    const auto [m, n] = block.loader_for_lane();
    if constexpr (kMulticast) empty = in_block(empty, Block::rank(block.part, m, n)), hold(empty);
    first = operands(0);
    if constexpr (kScaling == BLOCK) hold(row_scale);
    hold(frees);
  }

  DEVICE Operands operands(u32 stage) const {
    const auto moved = [&](u64 descriptor) {
      u32 address = u32(descriptor) + stage * (kStageBytes / 16);
      hold(address);
      return descriptor >> 32 << 32 | address;
    };
    Operands result = first;
    result.rows = moved(first.rows), result.columns = moved(first.columns);
    return result;
  }
  DEVICE void free(u32 stage) const {
    __syncwarp();  // every lane has read its scales
    barrier_arrive_if<kMulticast>(frees, empty + 8 * stage);
  }
};

// It starts from zero.
DEVICE void sum_box(const Operands& operands, float (&sums)[kWgmmaN / 2], int box, int block, int piece = 0) {
  operands.multiply<0>(sums, box, 0, block, piece);
#pragma unroll
  for (int quarter = 1; quarter < 4; ++quarter) operands.multiply<1>(sums, box, quarter, block, piece);
}

// The block scales of one box and one block of rows. What a thread can hold is read before the sums are
// ready.
struct BoxScales {
  float along_rows[2], along_columns[kSwap ? 1 : kScalesOfB];
  u32 of_a;

  DEVICE void load(const Reader& reader, u32 stage, int box, int block) {
    const auto value = [](u32 at) { return __uint_as_float(load_shared_bits(at)); };
    of_a = reader.smem.scales(stage) + box * kBoxScaleBytes;
    if constexpr (kSwap) {
      const u32 row = reader.row + 64 * block, of_b = of_a + 4 * kTileOfA;
      along_rows[0] = value(of_b + 4 * scale_of_b(row));
      along_rows[1] = kGated ? value(of_b + 4 * scale_of_b(row + 8)) : along_rows[0];
    } else {
      along_rows[0] = value(of_a + reader.row_scale + 4 * 64 * block);
      along_rows[1] = value(of_a + reader.row_scale + 4 * (64 * block + 8));
#pragma unroll
      for (int i = 0; i < kScalesOfB; ++i) along_columns[i] = value(of_a + 4 * (kTileOfA + i));
    }
  }

  DEVICE void add(float* sums, const float* partial, int across) const {
    const float shared = kSwap ? 0 : along_columns[scale_of_b(8 * across)];
    const float2 right =
        kSwap ? load_shared_pair(of_a + 32 * across + lane() % 4 * 8) : float2{shared, shared};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[i] = fmaf(partial[i], __fmul_rn(along_rows[i / 2], i % 2 ? right.y : right.x), sums[i]);
  }
};

}  // namespace gemmpick
