// What the kernel's parts share: its shape, and the ring of stages in shared memory.
namespace gemmpick {

constexpr int kRowBytes = 128, kBoxK = kRowBytes / kInputBytes;  // TMA and wgmma swizzle rows of 128 bytes
constexpr int kBoxes = kTileK / kBoxK;
constexpr int kRowBoxBytes = kTileM * kRowBytes, kColumnBoxBytes = kTileN * kRowBytes;
// A stage has all its 4-bit codes in one box, whose lines are swizzled by their own length.
constexpr bool kUnpacks = kWeights != WHOLE_VALUES;
constexpr int kCodeLineBytes = kTileK / 2;
constexpr int kRowStageBytes = kUnpacks ? kTileM * kCodeLineBytes : kBoxes * kRowBoxBytes;
constexpr int kStageBytes = kRowStageBytes + kBoxes * kColumnBoxBytes;
constexpr int kTileOfA = kSwap ? kTileN : kTileM, kTileOfB = kSwap ? kTileM : kTileN;  // along M, and N
constexpr int kClusterSize = kSplitK * kClusterM * kClusterN;
constexpr bool kMulticast = kClusterM * kClusterN > 1;
constexpr bool kPersistent = kSchedule != PLAIN;
constexpr int kTileWarpgroups = kSchedule == PINGPONG ? 1 : kConsumers;  // that share one tile
constexpr int kRowBlocks = kTileM / 64 / kTileWarpgroups;                // of 64 rows, in each of those
constexpr int kConsumerThreads = 128 * kConsumers;
constexpr bool kTakeTurns = kSchedule == PINGPONG;

using Accumulators = float[kRowBlocks][kTileN / 2];

template <class T, int length>
DEVICE void pin_all(T (&values)[length]) {
#pragma unroll
  for (int i = 0; i < length; ++i) pin(values[i]);
}
template <class T, int count, int length>
DEVICE void pin_all(T (&values)[count][length]) {
#pragma unroll
  for (int i = 0; i < count; ++i) pin_all(values[i]);
}

enum NamedBarrier { STARTED = 1, STAGES_FREE, TURN, CHUNK = TURN + 2, TABLE = CHUNK + 3, PARTS };

struct Smem {
  u32 base;
  DEVICE u32 row_box(u32 stage, int box) const { return base + stage * kStageBytes + box * kRowBoxBytes; }
  DEVICE u32 column_box(u32 stage, int box) const {
    return base + stage * kStageBytes + kRowStageBytes + box * kColumnBoxBytes;
  }
  DEVICE u32 scales(u32 stage) const { return base + kScalesOffset + stage * kStageScaleBytes; }
  DEVICE u32 table() const { return base + kTableOffset; }      // of the experts, or of a norm's factors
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

DEVICE void wait_for_stage(const Smem& smem, const Cursor& at, bool is_loaded = false) {
  if (!is_loaded) barrier_wait(smem.full(at.stage), at.parity);
  if constexpr (kGather) publish_to_tma();  // wgmma reads as TMA does, and threads wrote these rows
}

DEVICE u32 lane() { return threadIdx.x % 32; }

// Where a piece of 16 bytes lies in a box that TMA swizzles by the length of its lines.
template <int line_bytes>
DEVICE u32 swizzled(u32 line, u32 piece) {
  return line * line_bytes + (piece ^ line / (kRowBytes / line_bytes) % (line_bytes / 16)) * 16;
}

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
  // One lane frees a stage in each block that loads for this one: those of its column, then the others of its
  // row.
  DEVICE uint2 loader_for_lane() const {
    const bool in_column = lane() < kClusterM;
    return {in_column ? lane() : m, in_column ? n : (n + 1 + lane() - kClusterM) % kClusterN};
  }
};

// Clusters take turns at the numbered tiles. A scheduler gives each number its meaning.
struct Turns {
  u32 index = first();

  static DEVICE u32 first() { return blockIdx.x / kClusterSize; }
  static DEVICE u32 stride() { return gridDim.x / kClusterSize; }
  DEVICE bool is_first() const { return index == first(); }
  DEVICE void advance(u32 tiles = 1) { index += tiles * stride(); }
};

struct Tile {
  int row, column, matrix;  // the matrix is one of a batch, or an expert
  int expert_end;           // along M

  DEVICE int along_m() const { return kSwap ? column : row; }
  DEVICE int along_n() const { return kSwap ? row : column; }
  DEVICE int rows_end(const Parameters& p) const { return kGrouped && !kSwap ? expert_end : p.rows; }
  DEVICE int columns_end(const Parameters& p) const { return kGrouped && kSwap ? expert_end : p.columns; }
  DEVICE int m_end(const Parameters& p) const { return kSwap ? columns_end(p) : rows_end(p); }
  // Where one product of the batch starts in D, and in C.
  DEVICE long long output_offset(const Parameters& p) const {
    return kBatched ? p.ldd * (kSwap ? p.columns : p.rows) * matrix : 0;
  }
};

DEVICE int size_n(const Parameters& p) { return kSwap ? p.rows : p.columns; }

// A gated kernel walks N in eights of gate and of up by turns, so that one thread gets both sums of an
// output.
DEVICE int index_in_b(const Parameters& p, int along_n) {
  if constexpr (!kGated) return along_n;
  return along_n / 16 * 8 + along_n % 8 + (along_n / 8 % 2 ^ p.up_first) * (size_n(p) / 2);
}

DEVICE int index_in_a(const Parameters& p, int along_m) {
  if constexpr (!kGather) return along_m;
  return min(load_now(p.a_rows + along_m), p.a_lines - 1);
}

}  // namespace gemmpick
