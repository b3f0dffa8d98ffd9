/* Lets a C++ compiler take a library's kernels, in the place of CUDA's own words and of instructions.cuh.
 *
 * It includes no header, since it is compiled for every library. */
#pragma once

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
/* Blocks run one at a time. */
#define __shared__ static

struct Index {
  unsigned x;
};

/* These are the driver's. `exchange` waits for the whole warp, and gives what each lane has offered. */
extern "C" {
extern Index threadIdx, blockIdx, gridDim;
void __syncthreads();
const void *exchange(const void *offer, unsigned long bytes);
void violate(const char *rule);
float widen(unsigned short bits);
unsigned short narrow(float value);

void *memcpy(void *, const void *, unsigned long) noexcept;
#define UNARY(name) double name(double) noexcept; float name##f(float) noexcept;
#define BINARY(name) double name(double, double) noexcept; float name##f(float, float) noexcept;
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(ceil) UNARY(cos) UNARY(cosh)
UNARY(erf) UNARY(exp) UNARY(exp2) UNARY(fabs) UNARY(floor) UNARY(log) UNARY(log10) UNARY(log1p) UNARY(log2)
UNARY(nearbyint) UNARY(rint) UNARY(sin) UNARY(sinh) UNARY(sqrt) UNARY(tan) UNARY(tanh) UNARY(trunc)
BINARY(atan2) BINARY(fmod) BINARY(pow)

void load_matrices(unsigned (&parts)[4], const void *row);
void load_transposed(unsigned (&parts)[4], const void *row);
void multiply_matrices(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);
}

template <class T> T __shfl_xor_sync(unsigned lanes, T value, int apart) {
  if (~lanes) violate("only whole warps shuffle here");
  return ((const T *)exchange(&value, sizeof value))[threadIdx.x % 32 ^ apart];
}

/* What the driver looks up for a kernel. Every parameter has 64 bits. */
struct Kernel {
  void (*function)();
  unsigned parameters, most_threads;
};

template <class... Parameters> constexpr unsigned count_of(void (*)(Parameters...)) {
  static_assert(((sizeof(Parameters) == 8) && ... && true));
  return sizeof...(Parameters);
}

#define KERNEL(name, threads) extern "C" const Kernel about_##name = {(void (*)())name, count_of(name), threads};
