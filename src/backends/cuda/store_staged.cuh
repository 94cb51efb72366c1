// Stores a tile through shared memory.
namespace gemmpick {

constexpr int kChunksAcross = (kOutputN + 63) / 64, kChunks = kRowBlocks * kChunksAcross;
constexpr int kChunkRows = kGated && kSwap ? 32 : 64;
constexpr int kBufferBytes = (kOutputN < 64 ? kOutputN : 64) * kChunkRows * 2;
constexpr bool kStagesResidual = kStaged && kResidual;

// A warpgroup passes its tile through its own ring of buffers, in chunks of 64 x 64.
struct Chunk {
  int width, x, y;  // its columns, and its place in D
  DEVICE Chunk(Tile tile, int index) {
    const int across = index % kChunksAcross, row = tile.row + index / kChunksAcross * 64;
    width = across < kOutputN / 64 ? 64 : kOutputN % 64;
    x = kSwap ? row / (1 + kGated) : tile.column / (1 + kGated) + 64 * across;
    y = kSwap ? tile.column + 64 * across : row;
  }
  // Its lines are rows of D.
  DEVICE int lines() const { return kSwap ? width : 64; }
  DEVICE int length() const { return kSwap ? kChunkRows : width; }
  DEVICE u32 offset(u32 line, u32 piece) const {
    return kSwap || width == 64 ? swizzled<2 * kChunkRows>(line, piece) : line * width * 2 + piece * 16;
  }
};

// TMA cannot stop at an expert's last row, nor write unaligned rows. Then the warpgroup empties the buffer
// itself.
DEVICE bool suits_tma(const Parameters& p, const Chunk& chunk, Tile tile) {
  return kGrouped ? chunk.y + chunk.lines() <= tile.expert_end : !kAnyAlignment || p.aligned_d;
}

DEVICE void drain(const Parameters& p, const Chunk& chunk, Tile tile, u32 buffer) {
  Output* const d = p.d + tile.output_offset(p) + chunk.y * p.ldd + chunk.x;
  const int lines = min(chunk.lines(), tile.m_end(p) - chunk.y);
  const int length = min(chunk.length(), size_n(p) / (1 + kGated) - chunk.x);
  if constexpr (kGrouped) {
    const int piece = lane() % 8;
#pragma unroll 1
    for (int line = threadIdx.x % 128 / 8; line < lines && 8 * piece < length; line += 16)
      reinterpret_cast<float4*>(d + line * p.ldd)[piece] = load_shared(buffer + chunk.offset(line, piece));
  } else {
    const int x = threadIdx.x % 64;
#pragma unroll 4
    for (int line = threadIdx.x / 64 % 2; line < (x < length ? lines : 0); line += 2)
      d[line * p.ldd + x] = load_shared_bits<2>(buffer + chunk.offset(line, x / 8) + x % 8 * 2);
  }
  __syncwarp();
}

// A chunk of C lands in the buffer where the same chunk of D is then made. Each tile starts at the first.
DEVICE void fetch_residual(const Parameters& p, const Smem& smem, Tile tile, u32 group, int index) {
  const Chunk chunk(tile, index);
  const u32 buffer = group * kStoreBuffers + index % kStoreBuffers;
  tma_stores_wait<0>();
  barrier_expect(smem.c_arrived(buffer), chunk.width * kRowBytes);
  tma_load<2 + kBatched>(smem.scratch() + buffer * kBufferBytes,
                         p.output[2 * kStagesResidual + (chunk.width < 64)], {chunk.x, chunk.y, tile.matrix},
                         smem.c_arrived(buffer));
}

DEVICE void start_residual(const Parameters& p, const Smem& smem, Tile tile, u32 group) {
  if (threadIdx.x % 128 == 0) {
#pragma unroll 1
    for (int index = 0; index < kChunks; ++index) {
      const Chunk chunk(tile, index);
      if (index < kStoreBuffers)
        fetch_residual(p, smem, tile, group, index);
      else
        tma_prefetch<kBatched>(p.output[2 * kStagesResidual + (chunk.width < 64)], chunk.x, chunk.y,
                               tile.matrix);
    }
  }
  __syncwarp();
}

// The warpgroup goes on while TMA drains its buffers. `ring` lasts from tile to tile: it is the next buffer
// or, with a residual, the parity of each buffer's barrier.
DEVICE void store_staged(const Parameters& p, const Smem& smem, const Fusion& fusion,
                         const Accumulators& sums, Tile tile, u32 warp, u32& ring) {
  const u32 group = warp / 4;
  const bool issues = threadIdx.x % 128 == 0;
  if constexpr (kGrouped || kAnyAlignment) tile.row -= warp % 4 * 16;  // every warp may need a chunk's place
  if constexpr (!kPersistent && !kStagesResidual) sync_threads(STAGES_FREE, kConsumerThreads);
#pragma unroll
  for (int index = 0; index < kChunks; ++index) {
    const Chunk chunk(tile, index);
    const u32 buffer = kStagesResidual ? index % kStoreBuffers : ring;
    const u32 at = smem.scratch() + (group * kStoreBuffers + buffer) * kBufferBytes;
    if constexpr (kStagesResidual) {
      barrier_wait(smem.c_arrived(group * kStoreBuffers + buffer), ring >> buffer & 1);
      ring ^= 1 << buffer;
    } else if (kPersistent || index >= kStoreBuffers) {
      if (issues) tma_stores_wait<kStoreBuffers - 1>();
      sync_threads(CHUNK + group, 128);
    }
    // A lane names one row of D in the buffer, and a piece of 16 bytes in that row.
    const auto place = [&](int step) {
      const u32 eights = kSwap ? step : warp % 4 * 2 + lane() / 8 % 2;
      const u32 piece = !kSwap ? step : kGated ? warp % 4 : warp % 4 * 2 + lane() / 8 % 2;
      return at + 16 * eights * chunk.length() + chunk.offset(lane() % 8, piece);
    };
    uint2 c[kTogether] = {};
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      if (8 * step >= chunk.width) break;
#pragma unroll
      for (int next = 0; kStagesResidual && step % kTogether == 0 && next < kTogether; ++next)
        if (8 * (step + next) < chunk.width) c[next] = load_matrices<kSwap>(place(step + next));
      const uint2 bits = c[step % kTogether];
      const float4 residual = {widen(bits.x), widen(bits.x >> 16), widen(bits.y), widen(bits.y >> 16)};
      const int block = index / kChunksAcross, across = index % kChunksAcross * 8 + step;
      const float4 v = output_fragment(p, fusion, sums, residual, block, across);
      if constexpr (kGated && kSwap) {
        store_transposed_matrix(place(step), gated_rows(p, v));
      } else {
        const uint2 halves = {pack(v.x, v.y), pack(v.z, v.w)};
        store_matrices<kSwap>(place(step), halves.x, halves.y);
      }
    }
    publish_to_tma();
    sync_threads(CHUNK + group, 128);
    const bool by_tma = suits_tma(p, chunk, tile);
    if (!by_tma) drain(p, chunk, tile, at);
    if (issues) {
      if (by_tma) tma_store<kBatched>(p.output[chunk.width < 64], chunk.x, chunk.y, tile.matrix, at);
      tma_stores_commit();  // even of nothing, since the waits count one for each buffer
    }
    if constexpr (kStagesResidual) {
      if (issues && index + kStoreBuffers < kChunks)
        fetch_residual(p, smem, tile, group, index + kStoreBuffers);
      __syncwarp();
    } else if (++ring == kStoreBuffers) {
      ring = 0;
    }
  }
}

}  // namespace gemmpick
