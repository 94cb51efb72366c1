// Multiplies a stage whose rows pass through registers: 4-bit weights, which are unpacked there, or fp32
// whose K is strided, which wgmma cannot transpose.
namespace gemmpick {

// A batch is the wgmmas of one block of rows that start together. Two sets of registers take turns, so that
// one batch is prepared while the last one runs, and a stage must have an even number of them.
constexpr int kBatchSteps = kBoxes * kRowBlocks % 2 ? 2 : 4;
constexpr int kBatches = 4 * kBoxes / kBatchSteps * kRowBlocks;
// For each step: a thread's upper and lower row, and then both again further along K.
using Fragments = u32[kBatchSteps][4];

struct StridedRows {
  u32 first_strip, row;

  DEVICE void load(const Smem& smem, u32 stage, u32 first_row, int first_step) {
    first_strip = smem.row_box(stage, first_step / 4) + first_row / 32 * kBoxK * kRowBytes +
                  first_step % 4 * 8 * kRowBytes;
    row = first_row % 32 + lane() / 4;
  }

  DEVICE void make(Fragments& fragments) const {
#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 at = swizzled<kRowBytes>(lane() % 4 + i / 2 * 4, row / 4 + i % 2 * 2) + row % 4 * 4;
        fragments[step][i] = load_shared_bits(first_strip + step * 8 * kRowBytes + at);
      }
  }
};

// Each of these makes two weights, rounded once, from the codes that a word has of one eight along K.
constexpr u32 kBoth = 0x10001;

DEVICE u32 fp16_weights(u32 word, int eight, u32 scale, u32 zero) {
  if constexpr (kWeights == INT4) {
    constexpr u32 kBase = 0x6400 * kBoth;  // with a code in its lowest bits, it is that much larger
    const u32 code = masked_into(word >> 4 * eight, 15 * kBoth, kBase);
    return times(minus(code, zero * kBoth + kBase), scale * kBoth);
  }
  // E2M1's exponent and fraction become the lowest and the highest of fp16's, which is exact but too small.
  const u32 size = eight == 3 ? word >> 3 : word << 9 - 4 * eight;
  const u32 tiny = masked_into(size, (7 << 9) * kBoth, word << 12 - 4 * eight & 0x8000 * kBoth);
  return times(times(tiny, 0x7400 * kBoth), pack(__uint_as_float(scale << 23), __uint_as_float(scale << 23)));
}

// bf16 arithmetic is slow enough to set the pace of decode, so a code is read as a subnormal number, and one
// instruction scales it. For the factor to stay finite, all weights come out 2^kShrink too small.
constexpr int kShrink = 32;
DEVICE constexpr u32 two_to(int exponent) { return (127 + exponent << 7) * kBoth; }

DEVICE u32 bf16_weights(u32 word, int eight, u32 scale, u32 zero) {
  const int place = eight % 2 * 4;
  const u32 code = word >> eight / 2 * 8 & (15 << place) * kBoth;  // times 2^(place - 133)
  if constexpr (kWeights == MXFP4) {
    // Of two copies of the code, one gives its sign and the other its size, which is then 2^126 too small.
    const u32 tiny = code * ((1 << 12 | 1 << 6) >> place) & 0x81c0 * kBoth;
    return times(tiny, (scale + 126 - kShrink) * (kBoth << 7));
  }
  const u32 factor = times(scale * kBoth, two_to(133 - place - kShrink));
  if constexpr (kZeros) return times(minus(code, zero * (kBoth << place)), factor);
  return times_plus(code, factor, times(scale * kBoth, two_to(3 - kShrink) | 0x8000 * kBoth));  // less 8 steps
}

// nibbles.py describes the codes. A word is one row's part of two steps.
struct CodedRows {
  static constexpr int kWords = kBatchSteps / 2, kGroups = kGroupSize == 32 ? kWords : 1;
  static constexpr int kGroupSteps = kTileK / kStageGroups / 16;
  u32 words[2][2], scales[kGroups][2], zeros[kGroups][2];  // the last index is the upper or lower row

  // It keeps its scales until the next group.
  DEVICE void load(const Smem& smem, u32 stage, u32 first_row, int first_step) {
    const u32 at = smem.row_box(stage, 0) +
                   swizzled<kCodeLineBytes>(first_row + lane() % 16, first_step / 2 + lane() / 16 % kWords);
    if constexpr (kWords == 2) {
      const uint4 v = load_four_matrices(at);
      words[0][0] = v.x, words[0][1] = v.y, words[1][0] = v.z, words[1][1] = v.w;
    } else {
      const uint2 v = load_matrices<false>(at);
      words[0][0] = v.x, words[0][1] = v.y;
    }
#pragma unroll
    for (int group = 0; group < kGroups && first_step % kGroupSteps == 0; ++group)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 index = (first_step / kGroupSteps + group) * kTileM + first_row + lane() / 4 + 8 * half;
        scales[group][half] = load_shared_bits<kScaleBytes>(smem.scales(stage) + index * kScaleBytes);
        zeros[group][half] = kZeros ? load_shared_bits<1>(smem.scales(stage) + kZerosOffset + index) : 8;
      }
  }

  DEVICE void make(Fragments& fragments) const {
#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int group = step / 2 % kGroups, eight = step % 2 * 2 + i / 2;
        const u32 word = words[step / 2][i % 2], scale = scales[group][i % 2], zero = zeros[group][i % 2];
        fragments[step][i] =
            kHalfInputs ? fp16_weights(word, eight, scale, zero) : bf16_weights(word, eight, scale, zero);
      }
  }
};

struct Multiplier {
  Fragments sets[2] = {};

  // Calls `after_last_stage` once wgmma has finished with the stage before this one.
  template <class Callback>
  DEVICE void stage(const Smem& smem, u32 stage, u32 first_row, Accumulators& sums,
                    Callback after_last_stage) {
    if constexpr (kUnpacks)
      multiply<CodedRows>(smem, stage, first_row, sums, after_last_stage);
    else
      multiply<StridedRows>(smem, stage, first_row, sums, after_last_stage);
  }
  DEVICE void finish(Accumulators& sums) {
    wgmma_wait<0>();
    pin_all(sets[1]);
    pin_all(sums);
#pragma unroll
    for (int i = 0; kUnpacks && !kHalfInputs && i < kRowBlocks * kTileN / 2; ++i) {
      float& sum = sums[i / (kTileN / 2)][i % (kTileN / 2)];
      sum = __fmul_rn(sum, 1ull << kShrink);
    }
  }

 private:
  template <class Rows, class Callback>
  DEVICE void multiply(const Smem& smem, u32 stage, u32 first_row, Accumulators& sums,
                       Callback after_last_stage) {
    const u64 columns = operand_at<0>(smem.column_box(stage, 0));
    Rows blocks[kRowBlocks];
    const auto load = [&](int batch) {
      const u32 row = first_row + batch % kRowBlocks * 64 + threadIdx.x / 32 % 4 * 16;
      blocks[batch % kRowBlocks].load(smem, stage, row, batch / kRowBlocks * kBatchSteps);
    };
    load(0);
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      const Rows rows = blocks[batch % kRowBlocks];
      if (batch + 1 < kBatches) load(batch + 1);
      rows.make(sets[batch % 2]);
      pin_all(sets[batch % 2]);
      wgmma_begin();
#pragma unroll
      for (int i = 0; i < kBatchSteps; ++i) {
        const int step = batch / kRowBlocks * kBatchSteps + i;
        wgmma<1>(sums[batch % kRowBlocks], sets[batch % 2][i],
                 columns + (step / 4 * kColumnBoxBytes + step % 4 * 32) / 16);
      }
      wgmma_commit();
      wgmma_wait<1>();
      pin_all(sets[batch % 2 ^ 1]);  // wgmma read these until now
      if (batch == 0) after_last_stage();
    }
  }
};

}  // namespace gemmpick
