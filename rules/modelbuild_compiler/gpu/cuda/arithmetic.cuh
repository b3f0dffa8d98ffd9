/* What formulas are written in. Nothing here trades accuracy for speed. */

#define INLINE __device__ __forceinline__

/* A way to store. In registers it is a float. */
struct half {
  unsigned short bits;
  half() = default;
  INLINE half(float value) : bits(narrow(value)) {}
  INLINE operator float() const { return widen(bits); }
};

template <class To, class From> INLINE To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

/* These two give `x` if either is NaN, and the strict ones give the NaN. */
template <class T> INLINE T maximum(T x, T bound) { return bound > x ? bound : x; }
template <class T> INLINE T minimum(T x, T bound) { return bound < x ? bound : x; }
template <class T> INLINE T strict_maximum(T x, T y) { return y == y ? maximum(x, y) : y; }
template <class T> INLINE T strict_minimum(T x, T y) { return y == y ? minimum(x, y) : y; }

/* Of integers, as on a CPU: a divisor of 0 counts as 1. */
template <class T> INLINE T quotient(T x, T y) { return y == 0 ? x : y < 0 && y == T(-1) ? T(0 - x) : T(x / y); }
template <class T> INLINE T remainder_of(T x, T y) { return x - quotient(x, y) * y; }
template <class T> INLINE T floor_quotient(T x, T y) {
  return quotient(x, y) - (remainder_of(x, y) != 0 && (x < 0) != (y < 0));
}
template <class T> INLINE T floor_remainder(T x, T y) { return x - floor_quotient(x, y) * y; }

/* A negative index counts from the end, and one out of range is clamped. */
INLINE long long clamped(long long index, long long extent) {
  return minimum(maximum(index < 0 ? index + extent : index, 0LL), extent - 1);
}

/* NaN is greater than any number, so that the order is total. */
template <class T> INLINE bool greater(T x, T y) { return x > y || (x != x && y == y); }

/* Sizes, as in the host's plan.h. */
INLINE long long mb_smaller(long long a, long long b) { return a < b ? a : b; }
INLINE long long mb_larger(long long a, long long b) { return a > b ? a : b; }
INLINE long long mb_quotient(long long a, long long b) { return b < 1 ? a : a / b - (a % b < 0); }
