/* Every kernel strides over its work by the size of its grid, so any grid gives the same result. */

template <int THREADS, int EACH, class I, class Body> INLINE void for_each(I count, Body body) {
  for (I start = (I)blockIdx.x * (THREADS * EACH); start < count; start += (I)gridDim.x * (THREADS * EACH)) {
    if (EACH > 1 && start + THREADS * EACH <= count) {
#pragma unroll
      for (int i = 0; i < EACH; i++) body(start + i * THREADS + (I)threadIdx.x);
    } else {
#pragma unroll 1
      for (I i = start + (I)threadIdx.x; i < minimum(count, start + THREADS * EACH); i += THREADS) body(i);
    }
  }
}

/* A block gives RESULTS results, each from SLICES threads, over one of `parts` runs of the steps.
 * Neighbouring threads take neighbouring results if ACROSS, and otherwise neighbouring steps. */
template <int RESULTS, int SLICES, bool ACROSS, class I, class T, class Element, class Combine, class Finish>
INLINE void reduce(I results, I steps, I parts, T neutral, Element element, Combine combine, Finish finish) {
  __shared__ T totals[RESULTS * SLICES];
  const int thread = threadIdx.x, pitch = ACROSS ? RESULTS : 1;
  const int own = ACROSS ? thread % RESULTS : thread / SLICES, slice = ACROSS ? thread / RESULTS : thread % SLICES;
  const I groups = (results + RESULTS - 1) / RESULTS, run = (steps + parts - 1) / parts;
  for (I task = blockIdx.x; task < groups * parts; task += gridDim.x) {
    const I result = task % groups * RESULTS + own, part = task / groups;
    const I end = result < results ? minimum(steps, (part + 1) * run) : 0;
    T total = neutral;
#pragma unroll 9
    for (I step = part * run + slice; step < end; step += SLICES) total = combine(total, element(result, step));
#pragma unroll
    for (int width = SLICES / 2; width; width /= 2) {
      if (slice >= width && slice < 2 * width) totals[thread] = total;
      __syncthreads();
      if (slice < width) total = combine(total, totals[thread + width * pitch]);
    }
    if (!slice && result < results) finish(part, result, total);
    if (SLICES > 1) __syncthreads();
  }
}

/* Combines the values of each LANES neighbouring lanes, and gives them all the result. */
template <int LANES, class T, class Combine> INLINE T across_lanes(T value, Combine combine) {
#pragma unroll
  for (int apart = LANES / 2; apart; apart /= 2) value = combine(value, T(__shfl_xor_sync(~0u, +value, apart)));
  return value;
}

/* The whole block gives one result. It must wait for itself before it gives another. */
template <int THREADS, class I, class T, class Element, class Combine, class Finish>
INLINE void reduce_row(I steps, T total, Element element, Combine combine, Finish finish) {
  __shared__ T totals[THREADS / 32];
  for (I step = threadIdx.x; step < steps; step += THREADS) total = combine(total, element(step));
  total = across_lanes<32>(total, combine);
  if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = total;
  __syncthreads();
  if (threadIdx.x) return;
  for (int warp = 1; warp < THREADS / 32; warp++) total = combine(total, totals[warp]);
  finish(total);
}

/* One block. Gives how many elements are true, and then their positions. */
template <int THREADS, class I, class Mask> INLINE void compact(I count, Mask mask, long long *out) {
  __shared__ I found[THREADS];
  const I run = (count + THREADS - 1) / THREADS, first = (I)threadIdx.x * run, end = minimum(count, first + run);
  I own = 0, before = 0;
  for (I i = first; i < end; i++) own += mask(i);
  found[threadIdx.x] = own;
  __syncthreads();
  for (int thread = 0; thread < (int)threadIdx.x; thread++) before += found[thread];
  for (I i = first; i < end; i++)
    if (mask(i)) out[++before] = i;
  if (threadIdx.x == THREADS - 1) out[0] = before;
}

/* Non-maximum suppression, with a block for each row. In each round it keeps the best box that is still waiting,
 * and drops those that overlap that one. A row of `out` is a count, and from the end, the boxes kept. */
template <int THREADS, class I, class T, class Score, class Side>
INLINE void suppress(I rows, I count, long long most, T overlap, T threshold, Score score, Side side, bool *waiting,
                     long long *out) {
  __shared__ I leaders[THREADS];
  for (I row = blockIdx.x; row < rows; row += gridDim.x) {
    const auto better = [&](I a, I b) {
      if (a < 0 || b < 0) return maximum(a, b);
      return score(row, a) > score(row, b) || (score(row, a) == score(row, b) && a < b) ? a : b;
    };
    const auto span = [&](I a, I b, int axis) {
      return minimum(side(row, a, axis + 2), side(row, b, axis + 2)) - maximum(side(row, a, axis), side(row, b, axis));
    };
    const auto survives = [&](I box, I kept) {
      const T shared = maximum(span(box, kept, 0), T(0)) * maximum(span(box, kept, 1), T(0));
      const T both = span(box, box, 0) * span(box, box, 1) + span(kept, kept, 0) * span(kept, kept, 1);
      return box != kept && !(shared > 0 && shared / (both - shared) > overlap);
    };
    I kept = 0;
    for (I best = -1; kept < most; kept++) {
      I leader = -1;
      for (I box = threadIdx.x; box < count; box += THREADS) {
        bool &waits = waiting[row * count + box];
        waits = best < 0 ? score(row, box) > threshold : waits && survives(box, best);
        if (waits) leader = better(leader, box);
      }
      for (int width = THREADS / 2; width; width /= 2) {
        if (threadIdx.x >= width && threadIdx.x < 2 * width) leaders[threadIdx.x] = leader;
        __syncthreads();
        if (threadIdx.x < width) leader = better(leader, leaders[threadIdx.x + width]);
      }
      if (!threadIdx.x) leaders[0] = leader;
      __syncthreads();
      if ((best = leaders[0]) < 0) break;
      if (!threadIdx.x) out[row * (count + 1) + count - kept] = best;
    }
    if (!threadIdx.x) out[row * (count + 1)] = kept;
  }
}
