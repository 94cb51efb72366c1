// What TMA cannot load, the loader's threads copy: scales with any strides, and rows of A that lie apart.
// Nothing is copied for rows and columns past the end, whose sums are never stored.
//
// Beside busy consumers, a warp needs about as long for a stage's copies as wgmma does for its product. So
// they have warps of their own, the teams, which take the stages in turn. Only a wide gather needs all four.
namespace gemmpick {

constexpr int kCopyStride = kCopiers ? kCopiers : 32;
DEVICE constexpr int rounds_for(int pieces) { return (pieces + kCopyStride - 1) / kCopyStride; }
DEVICE int copier() { return kCopiers > 32 ? threadIdx.x - kConsumerThreads : lane(); }

// Block scales. For each box, a stage has A's, and then B's for each span of N that no block divides.
constexpr int kScaleBlock = 128, kBoxScaleBytes = kStageScaleBytes / kBoxes;
constexpr int kScalesOfB = kTileOfB / kScaleSpan;

DEVICE int scale_of_b(int along_n) {
  return kGated ? along_n / (2 * kScaleSpan) * 2 + along_n / 8 % 2 : along_n / kScaleSpan;
}

constexpr int kScaleRounds = rounds_for(kTileOfA);

struct BlockScales {
  const float *of_a[kScaleRounds], *of_b;
  bool in_fours;  // A's lie along M, in whole pieces of 16 bytes

  DEVICE void start(const Parameters& p, Tile tile) {
    const u32 first = u64(kSwap ? p.column_scales : p.row_scales) / 4 + tile.along_m();
    const int rows = min(kTileOfA, (kSwap ? p.columns : p.rows) - tile.along_m());
    const bool is_line = !kGather && kTileOfA > 32 && p.scale_a_step_m == 1;
    in_fours = is_line && (first | rows | p.scale_a_step_k) % 4 == 0;
#pragma unroll
    for (int round = 0; round < kScaleRounds; ++round) {
      const int within = (round * kCopyStride + copier()) * (in_fours ? 4 : 1);
      const int along_m = tile.along_m() + within;
      const bool real = within < kTileOfA && along_m < tile.m_end(p);
      of_a[round] =
          real ? (kSwap ? p.column_scales : p.row_scales) + 1ll * index_in_a(p, along_m) * p.scale_a_step_m
               : nullptr;
    }
    const int along_n =
        tile.along_n() + (kGated ? copier() / 2 * 2 * kScaleSpan + copier() % 2 * 8 : copier() * kScaleSpan);
    const long long offset = 1ll * tile.matrix * p.scale_b_step_expert +
                             1ll * (index_in_b(p, along_n) / kScaleBlock) * p.scale_b_step_n;
    of_b = copier() < kScalesOfB && along_n < size_n(p) ? (kSwap ? p.row_scales : p.column_scales) + offset
                                                        : nullptr;
  }

  DEVICE void copy(const Parameters& p, const Smem& smem, u32 stage, int depth) const {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const u32 block = u32(box ? min(depth + box * kBoxK, p.k - 1) : depth) / kScaleBlock;
      const u32 to = smem.scales(stage) + box * kBoxScaleBytes + 4 * copier();
      const u64 skipped = u64(block) * p.scale_a_step_k;
      if (in_fours) {
#pragma unroll
        for (int round = 0; round < rounds_for(kTileOfA / 4); ++round)
          if (of_a[round])
            copy_async<16>(to + 12 * copier() + 16 * round * kCopyStride, of_a[round] + skipped);
      } else {
#pragma unroll
        for (int round = 0; round < kScaleRounds; ++round)
          if (of_a[round]) copy_async<4>(to + 4 * round * kCopyStride, of_a[round] + skipped);
      }
      if (of_b) copy_async<4>(to + 4 * kTileOfA, of_b + u64(block) * p.scale_b_step_k);
    }
  }
};

// 4-bit weights. A stage has a line of scales for each of its groups, and then such lines of zero points.
constexpr int kStageGroups = kGroupSize && kGroupSize < kTileK ? kTileK / (kGroupSize + !kGroupSize) : 1;
constexpr int kScaleBytes = kWeights == MXFP4 ? 1 : 2, kZerosOffset = kStageGroups * kTileM * kScaleBytes;
constexpr int kEights = kTileM / 8, kGroupPieces = kStageGroups * kEights;

struct GroupScales {
  int along_n, matrix;

  DEVICE void start(const Parameters&, Tile tile) { along_n = tile.along_n(), matrix = tile.matrix; }

  DEVICE void copy(const Parameters& p, const Smem& smem, u32 stage, int depth) const {
#pragma unroll
    for (int round = 0; round < rounds_for(kGroupPieces); ++round) {
      const u32 piece = round * kCopyStride + copier();
      const int first = along_n + piece % kEights * 8;
      if (piece >= kGroupPieces || first >= p.rows) continue;
      const u32 groups = kGroupSize ? u32(p.k) / (kGroupSize + !kGroupSize) : 1;
      const u32 group = min(u32(depth) / (kGroupSize + !kGroupSize) + piece / kEights, groups - 1);
      const u64 at = u64(matrix * groups + group) * u32(p.rows) + index_in_b(p, first);
      copy_async<8 * kScaleBytes>(smem.scales(stage) + piece * 8 * kScaleBytes,
                                  p.group_scales + at * kScaleBytes);
      if constexpr (kZeros) copy_async<8>(smem.scales(stage) + kZerosOffset + piece * 8, p.zeros + at);
    }
  }
};

// Eight threads copy each line, into the places where TMA would put it.
constexpr int kGatherRounds = rounds_for(8 * kTileOfA), kLinesAtOnce = kCopyStride / 8;

struct GatheredRows {
  int lines[kGatherRounds];

  DEVICE void start(const Parameters& p, Tile tile) {
#pragma unroll
    for (int round = 0; round < kGatherRounds; ++round) {
      const int within = round * kLinesAtOnce + copier() / 8, along_m = tile.along_m() + within;
      lines[round] = within < kTileOfA && along_m < tile.m_end(p) ? index_in_a(p, along_m) : -1;
    }
  }

  DEVICE void copy(const Parameters& p, const Smem& smem, u32 stage, int depth) const {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int first = depth + box * kBoxK + copier() % 8 * (16 / kInputBytes);
      const char* const from = p.a + (first < p.k ? 1ll * first * kInputBytes : 0);
      const u32 to = kSwap ? smem.column_box(stage, box) : smem.row_box(stage, box);
#pragma unroll
      for (int round = 0; round < kGatherRounds; ++round)
        if (lines[round] >= 0)
          copy_async<16>(to + swizzled<kRowBytes>(round * kLinesAtOnce + copier() / 8, copier() % 8),
                         from + u64(u32(lines[round])) * p.a_pitch_bytes, first < p.k);
    }
  }
};

struct Copies {
  BlockScales block_scales;
  GroupScales group_scales;
  GatheredRows rows;

  DEVICE void start(const Parameters& p, Tile tile) {
    if constexpr (kScaling == BLOCK) block_scales.start(p, tile);
    if constexpr (kUnpacks) group_scales.start(p, tile);
    if constexpr (kGather) rows.start(p, tile);
  }
  DEVICE void copy(const Parameters& p, const Smem& smem, u32 stage, int depth) const {
    if constexpr (kGather) rows.copy(p, smem, stage, depth);
    if constexpr (kScaling == BLOCK) block_scales.copy(p, smem, stage, depth);
    if constexpr (kUnpacks) group_scales.copy(p, smem, stage, depth);
    arrive_after_copies(smem.full(stage));
  }
};

}  // namespace gemmpick
