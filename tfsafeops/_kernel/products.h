// A few rows times a weight that was packed once for the whole sequence. See loops.h.

// A tile of kTileRows by kTileVectors sums stays in registers.
constexpr int kTileRows = 6;

// One matrix of [depth, columns] for each gate, in panels that are one tile wide. A product reads
// each panel from start to end.
template <typename T>
class Packed {
 public:
  Packed(int gates, Index depth, Index columns)
      : depth(depth),
        width(Width<T>(columns)),
        columns_(columns),
        memory_((gates * depth * width + kAhead) * kVectorBytes) {}

  static constexpr Index kAhead = 1024 / kVectorBytes;  // how far a product prefetches
  const Index depth, width;

  bool ok() const { return memory_.data(); }

  Vector<T>* of(int gate) const {
    return static_cast<Vector<T>*>(memory_.data()) + gate * depth * width;
  }

  // Entry (k, column) is from[k * stride + column].
  void Pack(int gate, const T* from, Index stride) const {
    constexpr Index kBand = 8, kPanel = kTileVectors * Lanes<T>();
    for (Index band = 0; band < depth; band += kBand) {
      const Index end = std::min(band + kBand, depth);
      for (Index start = 0; start < columns_; start += kPanel) {
        const Index size = std::min(+kPanel, columns_ - start), vectors = Width<T>(size);
        Vector<T>* panel = of(gate) + start / Lanes<T>() * depth;
        for (Index k = band; k < end; ++k) {
          const T* row = from + k * stride + start;
          // The first is a copy of a size that the compiler knows.
          size == kPanel ? Load(panel + k * vectors, row, kPanel)
                         : Load(panel + k * vectors, row, size);
        }
      }
    }
  }

  // Entry (k, column) is from[column * stride + k].
  void PackTransposed(int gate, const T* from, Index stride) const {
    for (Index start = 0; start < width; start += kTileVectors) {
      const Index vectors = std::min<Index>(kTileVectors, width - start);
      Vector<T>* panel = of(gate) + start * depth;
      for (Index j = 0; j < vectors; ++j) {
        const Index column = (start + j) * Lanes<T>(), last = columns_ - 1 - column;
        const T* rows[Lanes<T>()];  // lanes past the end, which nothing reads, repeat the last
        for (Index lane = 0; lane < Lanes<T>(); ++lane) {
          rows[lane] = from + (column + std::min(lane, last)) * stride;
        }
        for (Index k = 0; k < depth; ++k) {
          Vector<T> gathered{};
          for (Index lane = 0; lane < Lanes<T>(); ++lane) gathered[lane] = rows[lane][k];
          panel[k * vectors + j] = gathered;
        }
      }
    }
  }

 private:
  const Index columns_;
  const Memory memory_;
};

// Rows of vectors. With a stride of 0, they are all the same one.
template <typename T>
struct Rows {
  const Vector<T>* data;
  Index stride;
};

template <typename T>
struct Tile {
  Rows<T> start;
  const T* left;
  Index left_stride, depth;
  const Vector<T>* panel;
  Vector<T>* result;
  Index result_stride;
};

template <typename T, int kRows, int kVectors>
__attribute__((noinline)) void MultiplyTile(const Tile<T>& tile) {
  Vector<T> sums[kRows][kVectors];
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kVectors; ++j) sums[i][j] = tile.start.data[i * tile.start.stride + j];
  }
  const Vector<T>* panel = tile.panel;
  const T *left = tile.left, *end = left + tile.depth;
  const Index stride = tile.left_stride;
  for (; left != end; ++left, panel += kVectors) {
    for (int j = 0; j < kVectors; j += 64 / kVectorBytes) {
      __builtin_prefetch(panel + Packed<T>::kAhead + j);
    }
    for (int i = 0; i < kRows; ++i) {
      for (int j = 0; j < kVectors; ++j) sums[i][j] += left[i * stride] * panel[j];
    }
  }
  Vector<T>* const result = tile.result;
  const Index result_stride = tile.result_stride;
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kVectors; ++j) result[i * result_stride + j] = sums[i][j];
  }
}

template <typename T, int kRows = kTileRows, int kVectors = kTileVectors>
inline void MultiplyTileOfSize(Index rows, Index vectors, const Tile<T>& tile) {
  if (kVectors > 1 && vectors < kVectors) {
    MultiplyTileOfSize<T, kRows, kVectors - (kVectors > 1)>(rows, vectors, tile);
  } else if (kRows > 1 && rows < kRows) {
    MultiplyTileOfSize<T, kRows - (kRows > 1), kVectors>(rows, vectors, tile);
  } else {
    MultiplyTile<T, kRows, kVectors>(tile);
  }
}

// result = start + left * weight.of(gate), where `start` may be `result`. A row's numbers do not
// depend on which rows are multiplied with it.
template <typename T>
void Multiply(Rows<T> start, const Vector<T>* left, Index rows, const Packed<T>& weight, int gate,
              Vector<T>* result) {
  const Index left_width = Width<T>(weight.depth), width = weight.width;
  const Index tiles = Ceiling(rows, kTileRows), height = rows / tiles, taller = rows % tiles;
  for (Index column = 0; column < width; column += kTileVectors) {
    for (Index index = 0, row = 0; index < tiles; row += height + (index++ < taller)) {
      const Tile<T> tile{{start.data + row * start.stride + column, start.stride},
                         reinterpret_cast<const T*>(left + row * left_width),
                         left_width * Lanes<T>(),
                         weight.depth,
                         weight.of(gate) + column * weight.depth,
                         result + row * width + column,
                         width};
      MultiplyTileOfSize(height + (index < taller), width - column, tile);
    }
  }
}
