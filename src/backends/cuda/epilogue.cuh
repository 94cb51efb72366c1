// From accumulators to D: directly, through shared memory and TMA, or after summing the parts of K.
//
// A fragment is a warp's 16 rows by 8 columns. A lane holds columns 2 * (lane % 4) and the next, in the
// rows lane / 4 (x and y) and lane / 4 + 8 (z and w).
namespace gemmpick {

constexpr int kFragmentsAcross = kTileN / 8;
constexpr int kWarpFragments = kRowBlocks * kFragmentsAcross;
constexpr int kFragmentBytes = 32 * sizeof(float4);

DEVICE u32 lane() { return threadIdx.x % 32; }

DEVICE float4 fragment(const Accumulators& sums, int block, int across) {
  const float* at = &sums[block][4 * across];
  return {at[0], at[1], at[2], at[3]};
}

DEVICE float activate(float x) {
  if constexpr (kEpilogue == BIAS_RELU) return x < 0 ? 0 : x;
  if constexpr (kEpilogue == BIAS_SILU) return __fdividef(x, 1 + __expf(-x));
  // GELU's tanh form, as in cuBLASLt: (1 + tanh(u)) / 2 is the logistic function of 2u.
  if constexpr (kEpilogue == BIAS_GELU)
    return __fdividef(x, 1 + __expf(-x * (1.5957691f + 0.0713548f * x * x)));
  return x;
}

// The fragment at (row, column) in the output's type: its upper 8 rows, and its lower 8.
DEVICE uint2 finish(const Parameters& p, float4 v, int row, int column) {
  if constexpr (kEpilogue != NONE) {
    const int n = kSwap ? row + lane() / 4 : column + lane() % 4 * 2, last = (kSwap ? p.rows : p.columns) - 1;
    const float first = widen(p.bias[min(n, last)]), second = widen(p.bias[min(n + (kSwap ? 8 : 1), last)]);
    v = {activate(v.x + first), activate(v.y + (kSwap ? first : second)),
         activate(v.z + (kSwap ? second : first)), activate(v.w + second)};
  }
  return {pack(v.x, v.y), pack(v.z, v.w)};
}

// N is a multiple of 8, so a lane's neighbouring outputs are inside D together or not at all.
DEVICE void store_fragment(const Parameters& p, float4 v, int row, int column) {
  const uint2 halves = finish(p, v, row, column);
  if constexpr (kSwap) {
    // Neighbouring lanes trade a register, so that one store fills whole 32-byte sectors.
    const u32 upper = transposed(halves.x), lower = transposed(halves.y);
    const bool odd = lane() % 2;
    const u32 traded = __shfl_xor_sync(~0u, odd ? upper : lower, 1);
    const int m = column + lane() / 4, n = row + 8 * odd + (lane() & 2) * 2;
    if (m < p.columns && n < p.rows)
      *reinterpret_cast<uint2*>(p.d + m * p.ldd + n) = odd ? uint2{traded, lower} : uint2{upper, traded};
  } else if (column < p.columns) {
    const int m = row + lane() / 4, n = column + lane() % 4 * 2;
    if (m < p.rows) *reinterpret_cast<u32*>(p.d + m * p.ldd + n) = halves.x;
    if (m + 8 < p.rows) *reinterpret_cast<u32*>(p.d + (m + 8) * p.ldd + n) = halves.y;
  }
}

// `row` is the warp's first.
DEVICE void store_directly(const Parameters& p, const Accumulators& sums, int row, int column) {
#pragma unroll
  for (int block = 0; block < kRowBlocks; ++block)
#pragma unroll
    for (int across = 0; across < kFragmentsAcross; ++across)
      store_fragment(p, fragment(sums, block, across), row + 64 * block, column + 8 * across);
}

// Each warpgroup passes chunks of 64 x 64 through its own ring of buffers, and goes on while TMA drains them.
DEVICE void store_staged(const Parameters& p, const Smem& smem, const Accumulators& sums, int row, int column,
                         u32 warp, u32& buffer) {
  constexpr int kChunks = (kTileN + 63) / 64, kBufferBytes = (kTileN < 64 ? kTileN : 64) * kRowBytes;
  const u32 group = warp / 4;
  const bool issues = threadIdx.x % 128 == 0;
  if constexpr (!kPersistent) sync_threads(STAGES_FREE, kConsumerThreads);
#pragma unroll
  for (int block = 0; block < kRowBlocks; ++block) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int width = chunk < kTileN / 64 ? 64 : kTileN % 64;
      const u32 at = smem.scratch() + (group * kStoreBuffers + buffer) * kBufferBytes;
      if (kPersistent || block * kChunks + chunk >= kStoreBuffers) {
        if (issues) tma_stores_wait<kStoreBuffers - 1>();
        sync_threads(CHUNK + group, 128);
      }
#pragma unroll
      for (int across = 0; across < 8; ++across) {
        if (8 * chunk + across >= kFragmentsAcross) break;
        const uint2 halves = finish(p, fragment(sums, block, 8 * chunk + across), row + 64 * block,
                                    column + 64 * chunk + 8 * across);
        // A lane names one row of D in the buffer, and a piece of 16 bytes in that row.
        const u32 line = kSwap ? 8 * across + lane() % 8 : warp % 4 * 16 + lane() % 16;
        const u32 piece = kSwap ? warp % 4 * 2 + lane() / 8 % 2 : across;
        const u32 offset = kSwap || width == 64 ? line * kRowBytes + (piece ^ lane() % 8) * 16
                                                : line * width * 2 + piece * 16;
        store_matrices<kSwap>(at + offset, halves.x, halves.y);
      }
      publish_to_tma();
      sync_threads(CHUNK + group, 128);
      const int y = row + 64 * block, x = column + 64 * chunk;
      if (issues) tma_store(p.output[width < 64], kSwap ? y : x, kSwap ? x : y, at);
      if (++buffer == kStoreBuffers) buffer = 0;
    }
  }
}

// The blocks that split K deal the tile's fragments out in turn.
DEVICE u32 bytes_from_other_parts(const Block& block) {
  const u32 owned = (4 * kConsumers * kWarpFragments - block.part + kSplitK - 1) / kSplitK;
  return owned * (kSplitK - 1) * kFragmentBytes;
}

// Sends each fragment to the block that owns it. The owner adds the parts in the order of K, so every run
// gives the same bits.
DEVICE void sum_parts_and_store(const Parameters& p, const Smem& smem, const Block& block,
                                const Accumulators& sums, int row, int column, u32 warp) {
  const u32 first = warp * kWarpFragments;
  const auto place = [&](u32 index, u32 part) {
    return smem.scratch() + ((first + index) / kSplitK * kSplitK + part) * kFragmentBytes + lane() * 16;
  };
#pragma unroll
  for (int index = 0; index < kWarpFragments; ++index) {
    const u32 owner = (first + index) % kSplitK;
    const float4 value = fragment(sums, index / kFragmentsAcross, index % kFragmentsAcross);
    if (owner == block.part)
      store_shared(place(index, block.part), value);
    else
      send(place(index, block.part), value, smem.parts_arrived(), Block::rank(owner, block.m, block.n));
  }
  barrier_wait(smem.parts_arrived(), 0);
  const u32 first_owned = (block.part + kSplitK - first % kSplitK) % kSplitK;
#pragma unroll 2
  for (u32 index = first_owned; index < kWarpFragments; index += kSplitK) {
    float4 sum = load_shared(place(index, 0));
#pragma unroll
    for (int part = 1; part < kSplitK; ++part) {
      const float4 more = load_shared(place(index, part));
      sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
    }
    store_fragment(p, sum, row + index / kFragmentsAcross * 64, column + index % kFragmentsAcross * 8);
  }
}

}  // namespace gemmpick
