// Multiplies a stage whose operands wgmma both reads from shared memory.
namespace gemmpick {

// A stage's operands. A descriptor counts addresses in 16 bytes, and one wgmma takes a quarter of a box's K.
struct Operands {
  u64 rows, columns;
  DEVICE Operands(const Smem& smem, u32 stage, u32 first_row)
      : rows(operand_at<kRowStrip>(smem.row_box(stage, 0) + first_row * kRowBytes)),
        columns(operand_at<kColumnStrip>(smem.column_box(stage, 0))) {}

  template <int adds>
  DEVICE void multiply(float (&sums)[kTileN / 2], int box, int quarter, int block) const {
    constexpr int kRowStep = 32 * (kRowStrip ? kRowStrip : 1),
                  kColumnStep = 32 * (kColumnStrip ? kColumnStrip : 1);
    wgmma<adds>(sums, rows + (box * kRowBoxBytes + block * 64 * kRowBytes + quarter * kRowStep) / 16,
                columns + (box * kColumnBoxBytes + quarter * kColumnStep) / 16);
  }
};

// The block scales of one box and one block of rows. What a thread can hold is read first: a wait for it
// between two wgmmas would leave the tensor cores idle.
struct BoxScales {
  float along_rows[2], along_columns[kSwap ? 1 : kScalesOfB];
  u32 of_a;

  DEVICE void load(u32 box_scales, u32 first_row) {
    const auto value = [](u32 at) { return __uint_as_float(load_shared_bits(at)); };
    const u32 row = first_row + threadIdx.x / 32 % 4 * 16, of_b = box_scales + 4 * kTileOfA;
    of_a = box_scales;
    if constexpr (kSwap) {
      along_rows[0] = value(of_b + 4 * scale_of_b(row));
      along_rows[1] = kGated ? value(of_b + 4 * scale_of_b(row + 8)) : along_rows[0];
    } else {
      along_rows[0] = value(of_a + 4 * (row + lane() / 4));
      along_rows[1] = value(of_a + 4 * (row + lane() / 4 + 8));
#pragma unroll
      for (int i = 0; i < kScalesOfB; ++i) along_columns[i] = value(of_b + 4 * i);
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

// The fp8 tensor cores add with fewer bits than fp32 has. Without fast_accum they sum only one box of K, and
// the threads add the boxes, each times its block scales.
struct Multiplier {
  float partials[kPartials + !kPartials][kTileN / 2] = {};

  // Calls `after_last_stage` once wgmma has finished with the stage before this one, unless it has partials.
  template <class Callback>
  DEVICE void stage(const Smem& smem, u32 stage, u32 first_row, Accumulators& sums,
                    Callback after_last_stage) {
    const Operands operands(smem, stage, first_row);
    if constexpr (kPartials > 0) {
#pragma unroll
      for (int block = 0; block < kRowBlocks; ++block)
#pragma unroll
        for (int first = 0; first < kBoxes; first += kPartials + !kPartials)
          add_boxes(operands, smem.scales(stage), first_row, sums[block], block, first);
    } else {
      wgmma_begin();
#pragma unroll
      for (int box = 0; box < kBoxes; ++box)
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter)
#pragma unroll
          for (int block = 0; block < kRowBlocks; ++block)
            operands.multiply<1>(sums[block], box, quarter, block);
      wgmma_commit();
      wgmma_wait<1>();
      after_last_stage();
    }
  }
  DEVICE void finish(Accumulators& sums) {
    wgmma_wait<0>();
    pin_all(sums);
  }

 private:
  DEVICE void add_boxes(const Operands& operands, u32 stage_scales, u32 first_row, float (&sums)[kTileN / 2],
                        int block, int first) {
    BoxScales scales[kPartials + !kPartials];
#pragma unroll
    for (int box = 0; kScaling == BLOCK && box < kPartials; ++box)
      scales[box].load(stage_scales + (first + box) * kBoxScaleBytes, first_row + 64 * block);
    pin_all(partials);
    wgmma_begin();
#pragma unroll
    for (int box = 0; box < kPartials; ++box) {
      operands.multiply<0>(partials[box], first + box, 0, block);
#pragma unroll
      for (int quarter = 1; quarter < 4; ++quarter)
        operands.multiply<1>(partials[box], first + box, quarter, block);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin_all(partials);
#pragma unroll
    for (int box = 0; box < kPartials; ++box)
#pragma unroll
      for (int i = 0; i < kTileN / 2; ++i) {
        if constexpr (kScaling != BLOCK)
          sums[i] += partials[box][i];
        else if (i % 4 == 0)
          scales[box].add(sums + i, partials[box] + i, i / 4);
      }
  }
};

}  // namespace gemmpick
