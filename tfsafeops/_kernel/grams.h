// Two symmetric Gram matrices, multiplied entry by entry a tile at a time, so that neither is
// stored and only one triangle of each is computed. See loops.h.

// A tile's sums and one side's rows stay in registers.
constexpr int kGramTile = kVectorBytes == 64 ? 4 : 3;

typedef float Unaligned __attribute__((vector_size(kVectorBytes), aligned(4)));
using GramTile = double[kGramTile][kGramTile];

// A sum moves from float to double after this many terms, or its error would grow with the width.
constexpr Index kGramRun = 128;

inline float LaneSum(const Vector<float>& vector) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[kVectorBytes / 16];
  std::memcpy(parts, &vector, kVectorBytes);
  for (int k = 1; k < kVectorBytes / 16; ++k) parts[0] += parts[k];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// The dot products of the rows from `row` on with those from `column` on. Past the last of
// `count` rows, that one is repeated.
inline void DotRows(const float* rows, Index count, Index width, Index row, Index column,
                    GramTile& tile) {
  const float *firsts[kGramTile], *seconds[kGramTile];
  for (int i = 0; i < kGramTile; ++i) {
    firsts[i] = rows + std::min(row + i, count - 1) * width;
    seconds[i] = rows + std::min(column + i, count - 1) * width;
  }
  std::memset(tile, 0, sizeof tile);
  const Index whole = width - width % Lanes<float>();
  Index at = 0;
  while (at < whole) {
    Vector<float> sums[kGramTile][kGramTile] = {};
    for (const Index end = std::min(at + kGramRun * Lanes<float>(), whole); at < end;
         at += Lanes<float>()) {
      Vector<float> first[kGramTile];
      for (int i = 0; i < kGramTile; ++i) {
        first[i] = *reinterpret_cast<const Unaligned*>(firsts[i] + at);
      }
      for (int j = 0; j < kGramTile; ++j) {
        const Vector<float> second = *reinterpret_cast<const Unaligned*>(seconds[j] + at);
        for (int i = 0; i < kGramTile; ++i) sums[i][j] += first[i] * second;
      }
    }
    for (int i = 0; i < kGramTile; ++i) {
      for (int j = 0; j < kGramTile; ++j) tile[i][j] += LaneSum(sums[i][j]);
    }
  }
  for (; at < width; ++at) {
    for (int i = 0; i < kGramTile; ++i) {
      for (int j = 0; j < kGramTile; ++j) tile[i][j] += firsts[i][at] * seconds[j][at];
    }
  }
}

// Fills in one example's results for a tile's rows, from `row` on.
inline void MultiplyGramRows(const Grams& p, Index example, Index row) {
  const Index rows = std::min<Index>(kGramTile, p.terms - row), first = example * p.terms;
  double products[kGramTile] = {};
  GramTile tiles[2];
  for (Index column = 0; column <= row; column += kGramTile) {
    for (int side = 0; side < 2; ++side) {
      const Index width = p.widths[side];
      DotRows(p.factors[side] + first * width, p.terms, width, row, column, tiles[side]);
    }
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < kGramTile && column + j <= row + i; ++j) {
        products[i] += (column + j < row + i ? 2.0 : 1.0) * tiles[0][i][j] * tiles[1][i][j];
      }
    }
  }
  for (Index i = 0; i < rows; ++i) {
    p.products[first + row + i] = products[i];
    for (int side = 0; side < 2; ++side) p.diagonals[side][first + row + i] = tiles[side][i][i];
  }
}

inline void MultiplyGrams(const Grams& p, const Threads& threads) {
  const Index tiles = Ceiling(p.terms, kGramTile), all = p.examples * tiles;
  const double work = 0.5 * p.examples * p.terms * p.terms * (p.widths[0] + p.widths[1]);
  // Several tasks for each thread, since an example's later rows take longer.
  const Index used = ThreadsFor(work, threads), tasks = std::min(used > 1 ? 4 * used : 1, all);
  threads.run(tasks, [&](Index task) {
    for (Index index = all * task / tasks; index < all * (task + 1) / tasks; ++index) {
      MultiplyGramRows(p, index / tiles, index % tiles * kGramTile);
    }
  });
}
