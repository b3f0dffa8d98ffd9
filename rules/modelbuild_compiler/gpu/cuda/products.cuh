/* Matrix products and convolutions, as tiles of [batches, rows, columns] that sum over `chunks` short runs.
 *
 * `left(batch, row, chunk)` and `right(batch, column, chunk)` give a run, with zeros past the operand's end.
 * The sum may be cut into `parts`, which go to blocks of their own and reach `finish` apart. */

template <class T, int WIDTH> struct alignas(sizeof(T) * WIDTH > 16 ? 16 : sizeof(T) * WIDTH) Chunk {
  T at[WIDTH];
};

/* The first `count` elements are read, and the others are `fill`. */
template <class T, int WIDTH, class Stored, class I>
INLINE Chunk<T, WIDTH> gather(const Stored *data, I offset, I stride, I count, T fill) {
  Chunk<T, WIDTH> chunk;
#pragma unroll
  for (int i = 0; i < WIDTH; i++) chunk.at[i] = i < count ? T(data[offset + i * stride]) : fill;
  return chunk;
}

/* For adjacent elements at an aligned place, which are one load. */
template <class T, int WIDTH, class Stored, class I>
INLINE Chunk<T, WIDTH> fetch(const Stored *data, I offset, bool inside, T fill) {
  Chunk<Stored, WIDTH> stored;
  Chunk<T, WIDTH> chunk;
  if (inside) stored = *(const Chunk<Stored, WIDTH> *)(data + offset);
#pragma unroll
  for (int i = 0; i < WIDTH; i++) chunk.at[i] = inside ? T(stored.at[i]) : fill;
  return chunk;
}

/* Halves stay packed in pairs. Their padding is always 0. */
template <class I> INLINE Chunk<unsigned, 4> fetch_halves(const half *data, I offset, bool inside) {
  return inside ? *(const Chunk<unsigned, 4> *)(data + offset) : Chunk<unsigned, 4>{};
}

template <class I> INLINE Chunk<unsigned, 4> gather_halves(const half *data, I offset, I stride, I count) {
  Chunk<unsigned, 4> chunk = {};
#pragma unroll
  for (int i = 0; i < 8; i++)
    if (i < count) chunk.at[i / 2] |= (unsigned)data[offset + i * stride].bits << i % 2 * 16;
  return chunk;
}

/* One block's share of the work. It sums the chunks from `first` up to `end`. */
template <int ROWS, int COLUMNS, int CHUNKS, class I> struct Tile {
  I row, column, batch, part, first, end;

  static INLINE I count(I batches, I rows, I columns, I parts) {
    return (rows + ROWS - 1) / ROWS * ((columns + COLUMNS - 1) / COLUMNS) * batches * parts;
  }

  INLINE Tile(I task, I batches, I rows, I columns, I chunks, I parts) {
    const I down = (rows + ROWS - 1) / ROWS, across = (columns + COLUMNS - 1) / COLUMNS;
    const I run = (chunks + parts * CHUNKS - 1) / (parts * CHUNKS) * CHUNKS;
    column = task % across * COLUMNS, task /= across;
    row = task % down * ROWS, task /= down;
    batch = task % batches, part = task / batches;
    first = part * run, end = minimum(chunks, first + run);
  }

  /* Through shared memory, one copy of the formula serves every result, and stores are adjacent. */
  template <int THREADS, class Results, class Finish>
  INLINE void store(const Results &results, I rows, I columns, Finish finish) const {
    __syncthreads();
#pragma unroll 2
    for (int n = threadIdx.x; n < ROWS * COLUMNS; n += THREADS)
      if (row + n / COLUMNS < rows && column + n % COLUMNS < columns)
        finish(part, batch, row + n / COLUMNS, column + n % COLUMNS, results[n / COLUMNS][n % COLUMNS]);
    __syncthreads();
  }
};

/* A thread's share of LINES x CHUNKS chunks, held in registers while the block multiplies the last ones. */
template <class C, int LINES, int CHUNKS, int THREADS> struct Stage {
  static constexpr int EACH = LINES * CHUNKS / THREADS;
  static_assert(EACH * THREADS == LINES * CHUNKS && THREADS % CHUNKS == 0);
  C held[EACH];

  static INLINE int line(int i) { return threadIdx.x / CHUNKS + i * (THREADS / CHUNKS); }
  static INLINE int place() { return threadIdx.x % CHUNKS; }

  template <class I, class Operand> INLINE void load(Operand operand, I batch, I start, I lines, I chunk, I end) {
#pragma unroll
    for (int i = 0; i < EACH; i++)
      held[i] = start + line(i) < lines && chunk + place() < end ? operand(batch, start + line(i), chunk + place()) : C{};
  }
};

/* On tensor cores: chunks of 8 halves, and sums in float. Four warps each take a quarter of the tile. */
template <int ROWS, int COLUMNS, int CHUNKS, class I, class Left, class Right, class Finish>
INLINE void tensor_product(I batches, I rows, I columns, I chunks, I parts, Left left, Right right, Finish finish) {
  constexpr int THREADS = 128, DOWN = ROWS / 32, ACROSS = COLUMNS / 16;
  using C = Chunk<unsigned, 4>;
  using Share = Tile<ROWS, COLUMNS, CHUNKS, I>;
  /* An odd pitch puts the eight rows of a matrix in different banks. */
  __shared__ union {
    C operands[2][ROWS + COLUMNS][CHUNKS + 1];
    float results[ROWS][COLUMNS + 8];
  } shared;
  const int lane = threadIdx.x % 32, top = threadIdx.x / 64 * (ROWS / 2), side = threadIdx.x / 32 % 2 * (COLUMNS / 2);

  for (I task = blockIdx.x; task < Share::count(batches, rows, columns, parts); task += gridDim.x) {
    const Share tile(task, batches, rows, columns, chunks, parts);
    Stage<C, ROWS, CHUNKS, THREADS> a;
    Stage<C, COLUMNS, CHUNKS, THREADS> b;
    float sums[DOWN][ACROSS][4] = {};
    a.load(left, tile.batch, tile.row, rows, tile.first, tile.end);
    b.load(right, tile.batch, tile.column, columns, tile.first, tile.end);
    int turn = 0;
#pragma unroll 1
    for (I chunk = tile.first; chunk < tile.end; chunk += CHUNKS, turn ^= 1) {
      auto &lines = shared.operands[turn];
#pragma unroll
      for (int i = 0; i < a.EACH; i++) lines[a.line(i)][a.place()] = a.held[i];
#pragma unroll
      for (int i = 0; i < b.EACH; i++) lines[ROWS + b.line(i)][b.place()] = b.held[i];
      __syncthreads();
      a.load(left, tile.batch, tile.row, rows, chunk + CHUNKS, tile.end);
      b.load(right, tile.batch, tile.column, columns, chunk + CHUNKS, tile.end);
#pragma unroll
      for (int k = 0; k < CHUNKS; k += 2) {
        unsigned x[DOWN][4], w[4];
#pragma unroll
        for (int i = 0; i < DOWN; i++) load_matrices(x[i], &lines[top + 16 * i + lane % 16][k + lane / 16]);
#pragma unroll
        for (int j = 0; j < ACROSS; j += 2) {
          load_matrices(w, &lines[ROWS + side + 8 * j + lane / 16 * 8 + lane % 8][k + lane / 8 % 2]);
#pragma unroll
          for (int i = 0; i < DOWN; i++) {
            multiply_matrices(sums[i][j], x[i], w[0], w[1]);
            multiply_matrices(sums[i][j + 1], x[i], w[2], w[3]);
          }
        }
      }
    }

    __syncthreads();
#pragma unroll
    for (int n = 0; n < DOWN * ACROSS * 4; n++) {
      const int i = n / 4 / ACROSS, j = n / 4 % ACROSS, e = n % 4;
      shared.results[top + 16 * i + e / 2 * 8 + lane / 4][side + 8 * j + lane % 4 * 2 + e % 2] = sums[i][j][e];
    }
    tile.template store<THREADS>(shared.results, rows, columns, finish);
  }
}

/* In any other type: chunks of 4. Each of 16 x 16 threads takes every sixteenth row and column. */
template <int ROWS, int COLUMNS, int CHUNKS, class T, class I, class Left, class Right, class Finish>
INLINE void plain_product(I batches, I rows, I columns, I chunks, I parts, Left left, Right right, Finish finish) {
  constexpr int THREADS = 256, DOWN = ROWS / 16, ACROSS = COLUMNS / 16;
  using C = Chunk<T, 4>;
  using Share = Tile<ROWS, COLUMNS, CHUNKS, I>;
  __shared__ union {
    C lines[ROWS + COLUMNS][CHUNKS + 1];
    T results[ROWS][COLUMNS];
  } shared;
  const int top = threadIdx.x / 16, side = threadIdx.x % 16;

  for (I task = blockIdx.x; task < Share::count(batches, rows, columns, parts); task += gridDim.x) {
    const Share tile(task, batches, rows, columns, chunks, parts);
    Stage<C, ROWS, CHUNKS, THREADS> a;
    Stage<C, COLUMNS, CHUNKS, THREADS> b;
    T sums[DOWN][ACROSS] = {};
    a.load(left, tile.batch, tile.row, rows, tile.first, tile.end);
    b.load(right, tile.batch, tile.column, columns, tile.first, tile.end);
#pragma unroll 1
    for (I chunk = tile.first; chunk < tile.end; chunk += CHUNKS) {
#pragma unroll
      for (int i = 0; i < a.EACH; i++) shared.lines[a.line(i)][a.place()] = a.held[i];
#pragma unroll
      for (int i = 0; i < b.EACH; i++) shared.lines[ROWS + b.line(i)][b.place()] = b.held[i];
      __syncthreads();
      a.load(left, tile.batch, tile.row, rows, chunk + CHUNKS, tile.end);
      b.load(right, tile.batch, tile.column, columns, chunk + CHUNKS, tile.end);
#pragma unroll 1
      for (int k = 0; k < CHUNKS; k++) {
#pragma unroll
        for (int n = 0; n < DOWN * ACROSS; n++) {
          const C x = shared.lines[top + n / ACROSS * 16][k], w = shared.lines[ROWS + side + n % ACROSS * 16][k];
#pragma unroll
          for (int e = 0; e < 4; e++) sums[n / ACROSS][n % ACROSS] += x.at[e] * w.at[e];
        }
      }
      __syncthreads();
    }

#pragma unroll
    for (int n = 0; n < DOWN * ACROSS; n++)
      shared.results[top + n / ACROSS * 16][side + n % ACROSS * 16] = sums[n / ACROSS][n % ACROSS];
    tile.template store<THREADS>(shared.results, rows, columns, finish);
  }
}
