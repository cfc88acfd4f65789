// Some sequences of the batch, which one thread takes through all steps. See loops.h.

constexpr Index kMostRows = 48;        // of a shard, so that a step's values stay in the cache
constexpr double kWorthAThread = 1e6;  // multiplications

// Of a matrix with a row for each of a shard's sequences.
struct Extent {
  Index columns;
  Index width, size;  // the vectors in a row, and in all rows
};

// The shard's state and values are matrices of its own, whose rows are whole vectors.
template <typename T>
class Shard {
 protected:
  using V = Vector<T>;

  Shard(const Recurrence<T>& problem, Index first, Index rows)
      : first_(first),
        rows_(rows),
        u_(Of(problem.units)),
        h_(Of(problem.outputs)),
        widest_(Of(std::max(problem.units, problem.outputs))),
        common_(problem) {
    zeros_ = Take(widest_.width), at_step_ = Take(widest_.size);
    TakeMasks(masks_, problem.recurrent_masks, h_);
    for (int k = 0; k < problem.Peepholes(); ++k) peepholes_[k] = Part(problem.extras.peepholes, k);
    for (int k = 0; k < problem.Norms(); ++k) {
      gains_[k] = Part(problem.extras.gains, k), shifts_[k] = Part(problem.extras.shifts, k);
    }
  }

  Extent Of(Index columns) const { return {columns, Width<T>(columns), rows_ * Width<T>(columns)}; }
  Extent OfState(int state) const { return state ? u_ : h_; }

  // Zeros, which last as long as the shard.
  V* Take(Index vectors) { return static_cast<V*>(memory_.Zeros(vectors * kVectorBytes)); }

  // A row with that `units` of a weight's entries, or with zeros if there is no weight.
  V* Part(const T* weight, int part) {
    V* row = Take(u_.width);
    if (weight) Load(row, weight + part * u_.columns, u_.columns);
    return row;
  }

  // A matrix for each gate, or nulls.
  void TakeMasks(V** to, Masks<T> masks, Extent extent) {
    for (int gate = 0; gate < kMaxGates; ++gate) {
      to[gate] = gate < masks.count ? Take(extent.size) : masks.count ? to[0] : nullptr;
      if (gate >= masks.count) continue;
      LoadRows(to[gate], extent, masks.data, gate * extent.columns, masks.count * extent.columns);
    }
  }

  // The batch's rows lie `stride` apart, from `offset` on.
  void LoadRows(V* to, Extent extent, const T* from, Index offset, Index stride) const {
    for (Index row = 0; row < rows_; ++row) {
      Load(to + row * extent.width, from + offset + (first_ + row) * stride, extent.columns);
    }
  }

  void StoreRows(T* to, const V* from, Extent extent, Index offset, Index stride) const {
    for (Index row = 0; row < rows_; ++row) {
      Store(to + offset + (first_ + row) * stride, from + row * extent.width, extent.columns);
    }
  }

  // At this step of a [batch, steps, columns].
  void StoreInSequence(T* to, const V* from, Extent extent) const {
    StoreRows(to, from, extent, step_ * extent.columns, common_.steps * extent.columns);
  }

  // This step of a [steps, batch, columns], if there is one. Valid until the next call.
  const V* AtStep(const T* from, Extent extent) const {
    if (!from) return nullptr;
    LoadRows(at_step_, extent, from, step_ * common_.batch * extent.columns, extent.columns);
    return at_step_;
  }

  void MaskAtStep(V* values, Extent extent, const T* all_masks) const {
    const V* masks = AtStep(all_masks, extent);
    for (Index i = 0; masks && i < extent.size; ++i) values[i] *= masks[i];
  }

  // Gives each sequence that skips this step its row of `from`, or else zeros.
  void WhereSkipped(V* to, Extent extent, const V* from) const {
    for (Index row = 0; common_.present && row < rows_; ++row) {
      if (common_.present[step_ * common_.batch + first_ + row]) continue;
      const Index start = row * extent.width;
      std::copy_n(from ? from + start : zeros_, extent.width, to + start);
    }
  }

  // Calls function(index, column) for each vector of a matrix of `units` columns.
  template <typename Function>
  void ForEach(Function function) const {
    for (Index start = 0, width = u_.width, size = u_.size; start < size; start += width) {
      for (Index column = 0; column < width; ++column) function(start + column, column);
    }
  }

  // Of the `units` numbers in the vectors term(column). Lanes past them hold anything.
  template <typename Term>
  T Mean(Term term) const {
    V sums{};
    for (Index column = 0; column + 1 < u_.width; ++column) sums += term(column);
    const V last = term(u_.width - 1);
    const Index used = u_.columns - (u_.width - 1) * Lanes<T>();
    T total = 0;
    for (Index lane = 0; lane < Lanes<T>(); ++lane) {
      total += sums[lane] + (lane < used ? last[lane] : T(0));
    }
    return total / u_.columns;
  }

  const V* Peephole(int gate) const { return peepholes_[PeepholeOf(gate)]; }

  const Index first_, rows_;
  const Extent u_, h_, widest_;  // of the units, of the outputs, and of the larger
  Index step_ = 0;
  V *zeros_, *masks_[kMaxGates], *gains_[kMaxNorms], *shifts_[kMaxNorms];

 private:
  const Recurrence<T>& common_;
  Arena memory_;
  V *at_step_, *peepholes_[kMaxPeepholes];
};

// All threads, or fewer if waking them would cost more than it saves.
inline Index ThreadsFor(double multiplications, const Threads& threads) {
  return Index(std::max(1.0, std::min<double>(threads.count, multiplications / kWorthAThread)));
}

// Packs the weights of each gate and of the projection, and then runs the shards, which never wait
// for each other.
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
    if (problem.extras.projection && packer == packers - 1) weights.PackProjection(problem);
  });
  std::atomic<bool> ok{true};
  threads.run(shards, [&](Index index) {
    const Index rows = problem.batch / shards, larger = problem.batch % shards;
    try {
      Kind(problem, weights, index * rows + std::min(index, larger), rows + (index < larger)).Run();
    } catch (const std::bad_alloc&) {
      ok = false;
    }
  });
  return ok;
}
