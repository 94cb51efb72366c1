// Prints the SMs that clusters of 1 to 16 blocks fill, at one block per SM.
#include <cstdio>

__global__ void idle() {}

int main() {
  constexpr int kSmemBytes = 200'000;
  cudaFuncSetAttribute(idle, cudaFuncAttributeMaxDynamicSharedMemorySize, kSmemBytes);
  cudaFuncSetAttribute(idle, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  for (unsigned size = 1; size <= 16; ++size) {
    cudaLaunchAttribute attribute;
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config{dim3(size), dim3(384), kSmemBytes, nullptr, &attribute, 1};
    int clusters = 0;
    if (cudaOccupancyMaxActiveClusters(&clusters, idle, &config)) return 1;
    std::printf("%u ", clusters * size);
  }
}
