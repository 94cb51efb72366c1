// The kernel's parameters, its shared memory, and which tile a block computes.
//
// "Rows" lie along tile_m, the 64-row axis of wgmma, and "columns" along tile_n. With kSwap the rows are
// the problem's N.
namespace gemmpick {

// Divides values below 2^31 by a multiplication.
struct Divisor {
  u32 value, multiplier, shift;
  DEVICE u32 quotient(u32 n) const { return (__umulhi(n, multiplier) + n) >> shift; }
};

struct Parameters {
  TensorMap row_operand, column_operand;
  // All that the first load needs is in one line of the constant cache.
  u32 k_steps, stage_load_bytes, early_launch, early_b;
  // Clusters take their tiles in bands, so that those that run together share operands in L2.
  u32 cluster_tiles, bands_divide_rows, last_band;
  Divisor band_tiles, band_width, last_band_width;
  Output* d;
  const Output* addend;  // the bias, or C
  long long ldd;
  int rows, columns;
  const float *row_scales, *column_scales;
  float alpha, beta;
  u32 matrix_tiles;  // the cluster tiles of one product of the batch
  // For D, and then for C: a whole chunk of 64 columns, and the narrower last one.
  TensorMap output[kEpilogue == RESIDUAL ? 4 : 2];
};

constexpr int kRowBytes = 128, kBoxK = kRowBytes / kInputBytes;  // TMA and wgmma swizzle rows of 128 bytes
constexpr int kBoxes = kTileK / kBoxK;
constexpr int kRowBoxBytes = kTileM * kRowBytes, kColumnBoxBytes = kTileN * kRowBytes;
constexpr int kStageBytes = kBoxes * (kRowBoxBytes + kColumnBoxBytes);
constexpr int kClusterSize = kSplitK * kClusterM * kClusterN;
constexpr bool kMulticast = kClusterM * kClusterN > 1;
constexpr bool kPersistent = kSchedule != PLAIN;
constexpr int kTileWarpgroups = kSchedule == PINGPONG ? 1 : kConsumers;  // that share one tile
constexpr int kRowBlocks = kTileM / 64 / kTileWarpgroups;                // of 64 rows, in each of those
constexpr int kConsumerThreads = 128 * kConsumers;

using Accumulators = float[kRowBlocks][kTileN / 2];

enum NamedBarrier { STARTED = 1, STAGES_FREE, TURN, CHUNK = TURN + 2 };

struct Smem {
  u32 base;
  DEVICE u32 row_box(u32 stage, int box) const { return base + stage * kStageBytes + box * kRowBoxBytes; }
  DEVICE u32 column_box(u32 stage, int box) const { return row_box(stage, kBoxes) + box * kColumnBoxBytes; }
  DEVICE u32 scratch() const { return base + kScratchOffset; }  // the epilogue's; it may reuse the stages
  DEVICE u32 full(u32 stage) const { return base + kBarrierOffset + 8 * stage; }
  DEVICE u32 empty(u32 stage) const { return full(kStages + stage); }
  DEVICE u32 parts_arrived() const { return full(2 * kStages); }
  DEVICE u32 c_arrived(u32 buffer) const { return full(2 * kStages + 1 + buffer); }
};

// A place in the ring of stages.
struct Cursor {
  u32 stage = 0, parity = 0;
  DEVICE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
  DEVICE void skip(u32 steps) {
    parity ^= (stage + steps) / kStages & 1;
    stage = (stage + steps) % kStages;
  }
};

// A block's place in its cluster, and its share of K.
struct Block {
  u32 part, m, n, first_step, steps;

  DEVICE explicit Block(const Parameters& p) {
    part = blockIdx.x % kSplitK;
    m = blockIdx.x / kSplitK % kClusterM;
    n = blockIdx.x / (kSplitK * kClusterM) % kClusterN;
    first_step = p.k_steps * part / kSplitK;
    steps = p.k_steps * (part + 1) / kSplitK - first_step;
  }
  static DEVICE u32 rank(u32 part, u32 m, u32 n) { return part + kSplitK * (m + kClusterM * n); }
};

struct Tile {
  int row, column, matrix;
};

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE u32 first_cluster_tile() { return blockIdx.x / kClusterSize; }
DEVICE u32 cluster_count() { return gridDim.x / kClusterSize; }

DEVICE Tile tile_at(const Parameters& p, const Block& block, u32 index) {
  const u32 matrix = kBatched ? index / p.matrix_tiles : 0;
  if constexpr (kBatched) index -= matrix * p.matrix_tiles;
  const u32 band = p.band_tiles.quotient(index), within = index - band * p.band_tiles.value;
  const Divisor width = band == p.last_band ? p.last_band_width : p.band_width;
  const u32 along = width.quotient(within);
  const u32 across = band * p.band_width.value + within - along * width.value;
  const u32 m = p.bands_divide_rows ? across : along, n = p.bands_divide_rows ? along : across;
  return {int((m * kClusterM + block.m) * kTileM), int((n * kClusterN + block.n) * kTileN), int(matrix)};
}

// Where one product of the batch starts in D, and in C.
DEVICE long long output_offset(const Parameters& p, Tile tile) {
  return kBatched ? p.ldd * (kSwap ? p.columns : p.rows) * tile.matrix : 0;
}

}  // namespace gemmpick
