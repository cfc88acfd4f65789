// Some sequences of the batch, which one thread takes through all steps. See loops.h.

constexpr Index kMostRows = 48;        // of a shard, so that a step's values stay in the cache
constexpr double kWorthAThread = 1e6;  // multiplications

// The shard's state and values are matrices of its own, whose rows are whole vectors.
template <typename T>
class Shard {
 public:
  using V = Vector<T>;

  bool ok() const { return memory_.data(); }

 protected:
  Shard(const Recurrence<T>& problem, Index first, Index rows, Index matrices, Index other_vectors)
      : first_(first),
        rows_(rows),
        units_(problem.units),
        width_(Width<T>(units_)),
        size_(rows * width_),
        common_(problem),
        memory_(((matrices + problem.recurrent_masks.count) * size_ + other_vectors) *
                kVectorBytes),
        free_(static_cast<V*>(memory_.data())) {}

  V* Take(Index vectors) { return (free_ += vectors) - vectors; }

  // A matrix for each gate, or nulls.
  void TakeMasks(V** to, Masks<T> masks, Index size) {
    const Index width = Width<T>(size);
    for (int gate = 0; gate < kMaxGates; ++gate) {
      to[gate] = gate < masks.count ? Take(rows_ * width) : masks.count ? to[0] : nullptr;
      for (Index row = 0; gate < masks.count && row < rows_; ++row) {
        const Index place = (first_ + row) * masks.count + gate;
        Load(to[gate] + row * width, masks.data + place * size, size);
      }
    }
  }

  // The batch's rows lie `stride` apart, from `offset` on.
  void LoadRows(V* to, const T* from, Index offset, Index stride) const {
    for (Index row = 0; row < rows_; ++row) {
      Load(to + row * width_, from + offset + (first_ + row) * stride, units_);
    }
  }

  void StoreRows(T* to, const V* from, Index offset, Index stride) const {
    for (Index row = 0; row < rows_; ++row) {
      Store(to + offset + (first_ + row) * stride, from + row * width_, units_);
    }
  }

  // Gives each sequence that skips this step its row of `from`, or else zeros.
  void WhereSkipped(Index step, V* to, const V* from) const {
    for (Index row = 0; common_.present && row < rows_; ++row) {
      if (common_.present[step * common_.batch + first_ + row]) continue;
      for (Index i = row * width_; i < (row + 1) * width_; ++i) to[i] = from ? from[i] : V{};
    }
  }

  const Index first_, rows_, units_, width_, size_;

 private:
  const Recurrence<T>& common_;
  const Memory memory_;
  V* free_;
};

// All threads, or fewer if waking them would cost more than it saves.
inline Index ThreadsFor(double multiplications, const Threads& threads) {
  return Index(std::max(1.0, std::min<double>(threads.count, multiplications / kWorthAThread)));
}

// Calls pack(gate) for each gate, and then runs the shards, which never wait for each other.
template <typename Kind, typename Problem, typename Weights>
bool RunShards(const Problem& problem, const Weights& weights, Index depth,
               const Threads& threads) {
  if (!weights.ok()) return false;
  const int gates = GateCount(problem.cell);
  const double entries = double(gates) * depth * problem.units;
  const Index used = ThreadsFor(entries * problem.batch * problem.steps, threads);
  const Index rounds = Ceiling(problem.batch, used * kMostRows);
  const Index shards = std::min(rounds * used, problem.batch);

  const Index packers = std::min<Index>(used, gates);
  threads.run(packers, [&](Index packer) {
    for (Index gate = packer; gate < gates; gate += packers) weights.Pack(problem, gate);
  });
  std::atomic<bool> ok{true};
  threads.run(shards, [&](Index index) {
    const Index rows = problem.batch / shards, larger = problem.batch % shards;
    Kind shard(problem, weights, index * rows + std::min(index, larger), rows + (index < larger));
    shard.ok() ? shard.Run() : ok.store(false);
  });
  return ok;
}
