// Multiplies stages with one set of partial sums. Two warpgroups keep the tensor cores busy by turns.
namespace gemmpick {

// A batch is the wgmmas that start together: of one block of rows, and of as many boxes as have partial sums.
constexpr int kBatchesAlongK = kBoxes / kPartials, kBatches = kRowBlocks * kBatchesAlongK;
// While wgmma works, the threads wait for the next stage and read its scales. That holds on to this stage for
// longer, which a kernel that waits for memory cannot afford.
constexpr bool kLooksAhead = !kSwap && kStages > 2;

struct Multiplier {
  float partials[kPartials][kTileN / 2] = {};
  struct Scales {
    BoxScales of[kPartials];
  };

  template <class Callback>
  DEVICE void multiply(const Reader& reader, Cursor& at, u32 steps, Accumulators& sums,
                       Callback after_first_stage) {
    Operands operands = reader.operands(at.stage);
    Scales next;
    if (kLooksAhead && steps) wait_for_stage(reader.smem, at), next = scales_of(reader, at.stage, 0);
#pragma unroll 1
    for (u32 left = steps; left; --left) {
      if constexpr (!kLooksAhead) wait_for_stage(reader.smem, at);
      const u32 stage = at.stage;
#pragma unroll
      for (int batch = 0; batch < kBatches; ++batch) {
        const bool is_last = batch == kBatches - 1;
        const Scales scales = kLooksAhead ? next : scales_of(reader, stage, batch);
        start(operands, batch);
        if (is_last) at.advance(), operands = reader.operands(at.stage);
        if constexpr (kLooksAhead) {
          if (is_last && left > 1) wait_for_stage(reader.smem, at);
          next = scales_of(reader, is_last && left > 1 ? at.stage : stage, (batch + 1) % kBatches);
        }
        wgmma_wait<0>();
        pin_all(partials);
        if (is_last && !kSwap) reader.free(stage);
        add(sums[batch / kBatchesAlongK], scales);
        if (is_last && kSwap) reader.free(stage);  // it reads A's scales as it adds
      }
      if (left == steps) after_first_stage();
    }
  }
  DEVICE void finish(Accumulators&) {}

 private:
  static DEVICE int first_box(int batch) { return batch % kBatchesAlongK * kPartials; }

  static DEVICE Scales scales_of(const Reader& reader, u32 stage, int batch) {
    Scales scales;
#pragma unroll
    for (int box = 0; kScaling == BLOCK && box < kPartials; ++box)
      scales.of[box].load(reader, stage, first_box(batch) + box, batch / kBatchesAlongK);
    return scales;
  }

  DEVICE void start(const Operands& operands, int batch) {
    pin_all(partials);
    wgmma_begin();
#pragma unroll
    for (int box = 0; box < kPartials; ++box)
      sum_box(operands, partials[box], first_box(batch) + box, batch / kBatchesAlongK);
    wgmma_commit();
  }

  DEVICE void add(float (&sums)[kTileN / 2], const Scales& scales) {
#pragma unroll
    for (int box = 0; box < kPartials; ++box)
#pragma unroll
      for (int i = 0; i < kTileN / 2; ++i) {
        if constexpr (kScaling != BLOCK)
          sums[i] += partials[box][i];
        else if (i % 4 == 0)
          scales.of[box].add(sums + i, partials[box] + i, i / 4);
      }
  }
};

}  // namespace gemmpick
