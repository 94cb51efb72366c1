// Contenders that misbehave, by their first launch argument. It follows launch.h in one source file.
#include <new>

enum Fault { WRITES_ZEROS, WRITES_NOTHING, TRAPS };

__global__ void misbehave(uint16_t* d, size_t count, int fault) {
  if (fault == TRAPS) __trap();
  for (size_t i = threadIdx.x; i < count && fault == WRITES_ZEROS; i += blockDim.x) d[i] = 0;
}

static size_t workspace_bytes(const GemmpickCall*) { return 0; }

static int keep_call(const GemmpickCall* call, GemmpickBinding* binding) {
  new (binding) GemmpickCall(*call);
  return GEMMPICK_OK;
}

static int launch(const GemmpickBinding* binding, cudaStream_t stream) {
  const auto& call = *reinterpret_cast<const GemmpickCall*>(binding);
  misbehave<<<1, 256, 0, stream>>>(static_cast<uint16_t*>(call.d), call.m * call.n, call.arguments[0]);
  return cudaGetLastError();
}

extern "C" __attribute__((visibility("default")))
const GemmpickKernel faulty = {workspace_bytes, keep_call, launch, 0};
