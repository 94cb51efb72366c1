// The launch contract that every built kernel and every baseline follows.
#include <cuda_runtime.h>
#include <stddef.h>
#include <stdint.h>

// One product D = A @ B on operands in device memory. Leading dimensions count elements.
struct GemmpickCall {
  int64_t m, n, k, batch;
  int64_t lda, ldb, ldd;
  const void *a, *b, *c, *bias, *scale_a, *scale_b;
  void* d;
  void* workspace;
  size_t workspace_bytes;
  float alpha, beta;
  int32_t sm_count;
  int32_t arguments[7];  // Launch arguments. Each back end gives them its own meaning.
};

// What `bind` prepares and `launch` consumes: tensor maps, the grid and the like.
struct alignas(128) GemmpickBinding {
  unsigned char bytes[4096];
};

// Positive statuses are cudaError_t values.
enum GemmpickStatus {
  GEMMPICK_OK = 0,
  GEMMPICK_UNSUPPORTED = -1,
  GEMMPICK_WORKSPACE_TOO_SMALL = -2,
  GEMMPICK_LAUNCH_FAILED = -3,
};

struct GemmpickKernel {
  size_t (*workspace_bytes)(const GemmpickCall*);
  int (*bind)(const GemmpickCall*, GemmpickBinding*);
  int (*launch)(const GemmpickBinding*, cudaStream_t);
  int32_t smem_bytes;
};
