/* Attention with a running softmax, so that scores never leave the block. There is at least one key. */

/* A running maximum starts from this, so that a hidden score less it is -inf and not NaN. */
constexpr float LOWEST = -3.402823466e38f;

/* A block of four warps takes 4 * EACH queries of one head, and passes over the keys 32 at a time. For the
 * scores each lane has a key. For the results each lane has every 32nd of the WIDTH columns. */
template <int DEPTH, int WIDTH, int EACH, class I, class Query, class Key, class Value, class Score, class Finish>
INLINE void attend(I heads, I queries, I keys, Query query, Key key, Value value, Score score, Finish finish) {
  constexpr int THREADS = 128, TILE = 4 * EACH, RUN = DEPTH < 128 ? DEPTH : 128, HELD = (WIDTH + 31) / 32;
  __shared__ float asked[TILE][RUN], offered[32][RUN + 1], weights[TILE][32];
  const int lane = threadIdx.x % 32, own = threadIdx.x / 32 * EACH;
  const I tiles = (queries + TILE - 1) / TILE;

  for (I task = blockIdx.x; task < heads * tiles; task += gridDim.x) {
    const I head = task / tiles, first = task % tiles * TILE;
    float peaks[EACH], totals[EACH] = {}, results[EACH][HELD] = {};
#pragma unroll
    for (int q = 0; q < EACH; q++) peaks[q] = LOWEST;

#pragma unroll 1
    for (I start = 0; start < keys; start += 32) {
      float products[EACH] = {};
#pragma unroll 1
      for (int from = 0; from < DEPTH; from += RUN) {
        __syncthreads();
        if (DEPTH > RUN || !start)
          for (int n = threadIdx.x; n < TILE * RUN; n += THREADS) {
            const int q = n / RUN, d = n % RUN;
            asked[q][d] = first + q < queries && from + d < DEPTH ? query(head, first + q, from + d) : 0.f;
          }
#pragma unroll 8
        for (int n = threadIdx.x; n < 32 * RUN; n += THREADS) {
          const int k = n / RUN, d = n % RUN;
          offered[k][d] = start + k < keys && from + d < DEPTH ? key(head, start + k, from + d) : 0.f;
        }
        __syncthreads();
#pragma unroll 8
        for (int d = 0; d < RUN; d++) {
#pragma unroll
          for (int q = 0; q < EACH; q++) products[q] += asked[own + q][d] * offered[lane][d];
        }
      }

#pragma unroll
      for (int q = 0; q < EACH; q++) {
        const bool is_real = first + own + q < queries && start + lane < keys;
        const float found = is_real ? score(head, first + own + q, start + lane, products[q]) : LOWEST;
        const float peak = across_lanes<32>(maximum(peaks[q], found), [](float x, float y) { return maximum(x, y); });
        const float shrink = expf(peaks[q] - peak), weight = is_real ? expf(found - peak) : 0.f;
        peaks[q] = peak, totals[q] = totals[q] * shrink + weight, weights[own + q][lane] = weight;
#pragma unroll
        for (int i = 0; i < HELD; i++) results[q][i] *= shrink;
      }
      __syncthreads();

      const int count = minimum(keys - start, (I)32);
#pragma unroll 4
      for (int k = 0; k < count; k++) {
#pragma unroll
        for (int i = 0; i < HELD; i++) {
          const float given = lane + 32 * i < WIDTH ? value(head, start + k, lane + 32 * i) : 0.f;
#pragma unroll
          for (int q = 0; q < EACH; q++) results[q][i] += weights[own + q][k] * given;
        }
      }
    }

#pragma unroll
    for (int q = 0; q < EACH; q++) {
      const float total = across_lanes<32>(totals[q], [](float x, float y) { return x + y; });
#pragma unroll
      for (int i = 0; i < HELD; i++)
        if (first + own + q < queries) finish(head, first + own + q, lane + 32 * i, results[q][i], total);
    }
  }
}

/* The same on tensor cores. A head has DEPTH and WIDTH runs of 16 halves, and the operands give the 8 from a place.
 *
 * Each of four warps takes 16 queries. A lane holds parts of two rows of the scores, which it shares with three
 * others. Scores leave the first product in the very layout that the second takes its left side in. */
template <int DEPTH, int WIDTH, class I, class Query, class Key, class Value, class Score, class Finish>
INLINE void tensor_attend(I heads, I queries, I keys, Query query, Key key, Value value, Score score, Finish finish) {
  constexpr int THREADS = 128, TILE = 64, KEYS = DEPTH + WIDTH > 8 ? 32 : 64;
  using C = Chunk<unsigned, 4>;
  /* An odd pitch puts the eight rows of a matrix in different banks. A row's total follows its results. */
  __shared__ union {
    struct {
      C queries[TILE][2 * DEPTH + 1], keys[KEYS][2 * DEPTH + 1], values[KEYS][2 * WIDTH + 1];
    } in;
    float results[TILE][16 * WIDTH + 8];
  } shared;
  const int lane = threadIdx.x % 32, top = threadIdx.x / 32 * 16;
  const I tiles = (queries + TILE - 1) / TILE;

  for (I task = blockIdx.x; task < heads * tiles; task += gridDim.x) {
    const I head = task / tiles, first = task % tiles * TILE;
    const auto stage = [&](auto &lines, auto operand, I start, I end) {
      constexpr int CHUNKS = sizeof lines[0] / sizeof(C) - 1, COUNT = sizeof lines / sizeof lines[0] * CHUNKS;
#pragma unroll
      for (int from = 0; from < COUNT; from += THREADS) {
        const int line = (from + threadIdx.x) / CHUNKS, chunk = (from + threadIdx.x) % CHUNKS;
        if (from + threadIdx.x < COUNT) lines[line][chunk] = start + line < end ? operand(head, start + line, 8 * chunk) : C{};
      }
    };
    float peaks[2] = {LOWEST, LOWEST}, totals[2] = {}, results[2 * WIDTH][4] = {};
    stage(shared.in.queries, query, first, queries);

#pragma unroll 1
    for (I start = 0; start < keys; start += KEYS) {
      stage(shared.in.keys, key, start, keys);
      stage(shared.in.values, value, start, keys);
      __syncthreads();
      float scores[KEYS / 8][4] = {};
      unsigned a[4], b[4];
#pragma unroll
      for (int k = 0; k < DEPTH; k++) {
        load_matrices(a, &shared.in.queries[top + lane % 16][2 * k + lane / 16]);
#pragma unroll
        for (int j = 0; j < KEYS / 8; j += 2) {
          load_matrices(b, &shared.in.keys[8 * j + lane / 16 * 8 + lane % 8][2 * k + lane / 8 % 2]);
          multiply_matrices(scores[j], a, b[0], b[1]);
          multiply_matrices(scores[j + 1], a, b[2], b[3]);
        }
      }

#pragma unroll
      for (int r = 0; r < 2; r++) {
        const I row = first + top + 8 * r + lane / 4;
        float peak = peaks[r];
#pragma unroll
        for (int n = 0; n < KEYS / 4; n++) {
          const I column = start + n / 2 * 8 + lane % 4 * 2 + n % 2;
          float &found = scores[n / 2][2 * r + n % 2];
          found = row < queries && column < keys ? score(head, row, column, found) : bits_as<float>(0xff800000u);
          peak = maximum(peak, found);
        }
        peak = across_lanes<4>(peak, [](float x, float y) { return maximum(x, y); });
        const float shrink = expf(peaks[r] - peak);
        peaks[r] = peak, totals[r] *= shrink;
#pragma unroll
        for (int n = 0; n < KEYS / 4; n++) {
          float &found = scores[n / 2][2 * r + n % 2];
          totals[r] += found = expf(found - peak);
        }
#pragma unroll
        for (int n = 0; n < 4 * WIDTH; n++) results[n / 2][2 * r + n % 2] *= shrink;
      }

#pragma unroll
      for (int k = 0; k < KEYS / 16; k++) {
#pragma unroll
        for (int i = 0; i < 4; i++)
          a[i] = narrow(scores[2 * k + i / 2][i % 2 * 2]) | (unsigned)narrow(scores[2 * k + i / 2][i % 2 * 2 + 1]) << 16;
#pragma unroll
        for (int j = 0; j < WIDTH; j++) {
          load_transposed(b, &shared.in.values[16 * k + lane % 16][2 * j + lane / 16]);
          multiply_matrices(results[2 * j], a, b[0], b[1]);
          multiply_matrices(results[2 * j + 1], a, b[2], b[3]);
        }
      }
      __syncthreads();
    }

#pragma unroll
    for (int r = 0; r < 2; r++) {
      float *line = shared.results[top + 8 * r + lane / 4];
      const float total = across_lanes<4>(totals[r], [](float x, float y) { return x + y; });
      if (lane % 4 == 0) line[16 * WIDTH] = total;
#pragma unroll
      for (int n = 0; n < 4 * WIDTH; n++) line[n / 2 * 8 + lane % 4 * 2 + n % 2] = results[n / 2][2 * r + n % 2];
    }
    __syncthreads();
#pragma unroll 2
    for (int n = threadIdx.x; n < TILE * 16 * WIDTH; n += THREADS) {
      const int row = n / (16 * WIDTH), column = n % (16 * WIDTH);
      if (first + row < queries) finish(head, first + row, column, shared.results[row][column], shared.results[row][16 * WIDTH]);
    }
    __syncthreads();
  }
}
