// The loop backward, around the steps of equations.h. See loops.h.

// Transposed.
template <typename T>
struct BackwardWeights {
  explicit BackwardWeights(const Backward<T>& problem)
      : recurrent_kernel(GateCount(problem.cell), problem.units, problem.outputs),
        projection(!!problem.extras.projection, problem.outputs, problem.units) {}

  bool ok() const { return recurrent_kernel.ok() && projection.ok(); }

  void Pack(const Backward<T>& problem, int gate) const {
    const Index units = problem.units, stride = GateCount(problem.cell) * units;
    recurrent_kernel.PackTransposed(gate, problem.recurrent_kernel + gate * units, stride);
  }

  void PackProjection(const Backward<T>& problem) const {
    projection.PackTransposed(0, problem.extras.projection, problem.outputs);
  }

  const Packed<T> recurrent_kernel, projection;
};

template <typename T>
class BackwardShard : Shard<T> {
  using V = Vector<T>;
  using Shard<T>::rows_;
  using Shard<T>::u_;
  using Shard<T>::h_;
  using Shard<T>::step_;
  using Shard<T>::zeros_;
  using Shard<T>::Take;

 public:
  BackwardShard(const Backward<T>& problem, const BackwardWeights<T>& weights, Index first,
                Index rows)
      : Shard<T>(problem, first, rows), p_(problem), weights_(weights) {
    for (int k = 0; k < StateCount(p_.cell); ++k) {
      for (V** matrices : {later_, copies_, earlier_}) matrices[k] = Take(this->OfState(k).size);
    }
    of_sum_ = Take(u_.size), of_read_ = Take(h_.size), inner_ = Take(u_.size);
    recalled_ = Take(this->widest_.size);
    for (int k = 0; k < p_.VectorParts(); ++k) of_peepholes_[k] = Take(u_.size);
    of_gains_ = of_peepholes_ + p_.Peepholes(), of_shifts_ = of_gains_ + p_.Norms();
  }

  void Run() {
    for (int k = 0; k < StateCount(p_.cell); ++k) {
      this->LoadRows(later_[k], this->OfState(k), p_.of_last[k], 0, p_.StateSize(k));
    }
    for (step_ = p_.steps - 1; step_ >= 0; --step_) {
      noted_ = p_.NoteColumns();
      Retreat();
    }
    for (int k = 0; k < StateCount(p_.cell); ++k) {
      this->StoreRows(p_.of_first[k], later_[k], this->OfState(k), 0, p_.StateSize(k));
    }
    for (int k = 0, parts = p_.VectorParts(); k < parts; ++k) {
      this->StoreRows(p_.of_vectors, of_peepholes_[k], u_, k * p_.units, parts * p_.units);
    }
  }

 private:
  // In equations.h.
  void Retreat();
  void StepLstm();
  void StepGru();
  void StepResetAfterGru();
  void Through(int gate, const V* factor, V* of_value, bool peeps = false);
  void Unclip(V* gradients, Extent extent, const T* limit);
  void Unnormalize(int norm, V* gradients);

  // Valid until the next call of AtStep.
  const V* Slope(int slope) const { return this->AtStep(p_.slopes[slope], u_); }

  void Scale(int slope, const V* factor, V* result) const {
    const V* slopes = Slope(slope);
    for (Index i = 0, size = u_.size; i < size; ++i) result[i] = slopes[i] * factor[i];
  }

  // The step's last note that has not been recalled. Valid until the next call.
  const V* Recall(Extent extent) {
    const Index stride = p_.NoteColumns();
    noted_ -= extent.columns;
    this->LoadRows(recalled_, extent, p_.notes, step_ * p_.batch * stride + noted_, stride);
    return recalled_;
  }

  // Gives out `of_sum_` as that gate's, and adds to `of_value` what reaches it from there.
  void ThroughSum(int gate, V* of_value) {
    const auto to = p_.of_sums[gate];
    this->StoreRows(to.data, of_sum_, u_, step_ * to.stride, p_.steps * to.stride);
    if (const V* masks = this->masks_[gate]) {
      Multiply<T>({zeros_, 0}, of_sum_, rows_, weights_.recurrent_kernel, gate, of_read_);
      for (Index i = 0; i < h_.size; ++i) of_value[i] += of_read_[i] * masks[i];
    } else {
      Multiply<T>({of_value, h_.width}, of_sum_, rows_, weights_.recurrent_kernel, gate, of_value);
    }
  }

  const Backward<T>& p_;
  const BackwardWeights<T>& weights_;
  Index noted_;
  // The gradients of the state after this step, of the cell's new state, and of the state before.
  V *later_[kMaxStates], *given_[kMaxStates], *earlier_[kMaxStates];
  V* copies_[kMaxStates];  // for `given_`, where it differs from `later_`
  V *of_sum_, *of_read_, *inner_, *recalled_;
  // Each sequence's totals over the steps. The last two point into the first.
  V *of_peepholes_[kMaxPeepholes + 2 * kMaxNorms], **of_gains_, **of_shifts_;
};

template <typename T>
bool RunBackward(const Backward<T>& problem, const Threads& threads) {
  return RunShards<BackwardShard<T>>(problem, BackwardWeights<T>(problem), problem.outputs,
                                     threads);
}
