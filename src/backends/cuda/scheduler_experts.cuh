// The scheduler for experts, whose rows only the device knows. The grid has room for any routing.
namespace gemmpick {

constexpr int kClusterAlongM = kTileOfA * (kSwap ? kClusterN : kClusterM);
constexpr int kClusterAlongN = kTileOfB * (kSwap ? kClusterM : kClusterN);
constexpr u32 kBandTiles = 2048 / kClusterAlongM;

// For each expert and one more, the table has its first row, and the tiles along M of all before it.
DEVICE u32 table_entry(const Smem& smem, u32 expert) { return smem.table() + 8 * expert; }

template <class Combine>
DEVICE u32 over_earlier_lanes(u32 value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 other = __shfl_up_sync(~0u, value, distance);
    if (lane() >= distance) value = combine(value, other);
  }
  value = __shfl_up_sync(~0u, value, 1);
  return lane() ? value : 0;
}

// Each lane takes a run of experts. Ends are made to rise and to stay within M, whatever the offsets hold.
template <int kMostRun = kMostExperts / 32>
DEVICE void fill_table(const Parameters& p, const Smem& smem) {
  if constexpr (kMostRun > 1)  // every load waits for this, and longer runs take longer
    if (p.experts <= 32 * (kMostRun / 4)) return fill_table<kMostRun / 4>(p, smem);
  const u32 run = (p.experts + 31) / 32, first = lane() * run;
  const auto is_own = [&](int i) { return i < run && first + i < p.experts; };
  const auto tiles_between = [](u32 start, u32 end) {
    return (end - start + kClusterAlongM - 1) / kClusterAlongM;
  };
  int ends[kMostRun];
  wait_for_earlier_kernels();
#pragma unroll
  for (int i = 0; i < kMostRun; ++i) ends[i] = is_own(i) ? load_now(p.offsets + first + i) : 0;
#pragma unroll
  for (int i = 0; i < kMostRun; ++i)
    ends[i] = min(max(ends[i], i ? ends[i - 1] : 0), kSwap ? p.columns : p.rows);
  const int start = over_earlier_lanes(ends[kMostRun - 1], [](u32 x, u32 y) { return max(x, y); });
  u32 tiles[kMostRun];
#pragma unroll
  for (int i = 0; i < kMostRun; ++i) {
    ends[i] = max(ends[i], start);
    tiles[i] = tiles_between(i ? ends[i - 1] : start, ends[i]) + (i ? tiles[i - 1] : 0);
  }
  const u32 earlier = over_earlier_lanes(tiles[kMostRun - 1], [](u32 x, u32 y) { return x + y; });
  if (lane() < 2) store_shared_bits(table_entry(smem, 0) + 4 * lane(), 0);
#pragma unroll
  for (int i = 0; i < kMostRun; ++i) {
    if (!is_own(i)) continue;
    store_shared_bits(table_entry(smem, first + i + 1), ends[i]);
    store_shared_bits(table_entry(smem, first + i + 1) + 4, earlier + tiles[i]);
  }
}

struct Scheduler : Turns {
  Smem smem;
  u32 count;

  // Every thread calls this, and one warp `fills`. Returns whether the block has any tile.
  static DEVICE bool start(const Parameters& p, const Smem& smem, bool fills) {
    if (fills) fill_table(p, smem);
    __syncwarp();
    sync_threads(TABLE, kThreads);
    return first() < Scheduler(p, smem).count;
  }
  DEVICE Scheduler(const Parameters& p, const Smem& smem)
      : smem(smem), count(tiles_before(p.experts) * p.tiles_along_n.value) {}

  // A block that splits K must have no way to exit after it arrives at the cluster's barrier: even an exit
  // that is not taken waits for that barrier, and so for the loader.
  DEVICE bool has_tile(const Parameters&) const { return !kPersistent || index < count; }
  DEVICE bool has_next(const Parameters&) const { return index + stride() < count; }
  DEVICE Block share(const Parameters&, Block block) const { return block; }

  // An expert's tiles come in bands along M. Neighbours share weights, and a band's rows stay in L2.
  DEVICE Tile tile(const Parameters& p, const Block& block) const {
    const u32 across = p.tiles_along_n.value, wanted = p.tiles_along_n.quotient(index);
    u32 expert = 0;
#pragma unroll 1
    for (u32 step = 1u << 31 - __clz(p.experts - 1); step; step /= 2)
      if (tiles_before(min(expert + step, p.experts)) <= wanted) expert += step;
    const u32 before = tiles_before(expert), skipped = (wanted - before) / kBandTiles * kBandTiles;
    const u32 width = min(tiles_before(expert + 1) - before - skipped, kBandTiles);
    const u32 within = index - (before + skipped) * across, n = within / width,
              m = skipped + within - n * width;
    const int along_m = load_shared_bits(table_entry(smem, expert)) + m * kClusterAlongM +
                        (kSwap ? block.n : block.m) * kTileOfA;
    const int along_n = n * kClusterAlongN + (kSwap ? block.m : block.n) * kTileOfB;
    const int end = load_shared_bits(table_entry(smem, expert + 1));
    return {kSwap ? along_n : along_m, kSwap ? along_m : along_n, int(expert), end};
  }

 private:
  DEVICE u32 tiles_before(u32 expert) const { return load_shared_bits(table_entry(smem, expert) + 4); }
};

}  // namespace gemmpick
