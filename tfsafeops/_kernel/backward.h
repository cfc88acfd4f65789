// The steps back of recurrence/equations.py. See loops.h.

template <typename T>
struct BackwardWeights {
  explicit BackwardWeights(const Backward<T>& problem)
      : transposed(GateCount(problem.cell), problem.units, problem.units) {}

  bool ok() const { return transposed.ok(); }

  void Pack(const Backward<T>& problem, int gate) const {
    const Index units = problem.units, stride = GateCount(problem.cell) * units;
    transposed.PackTransposed(gate, problem.recurrent_kernel + gate * units, stride);
  }

  const Packed<T> transposed;
};

template <typename T>
class BackwardShard : public Shard<T> {
  using V = Vector<T>;
  using Shard<T>::rows_;
  using Shard<T>::units_;
  using Shard<T>::width_;
  using Shard<T>::size_;

 public:
  BackwardShard(const Backward<T>& problem, const BackwardWeights<T>& weights, Index first,
                Index rows)
      : Shard<T>(problem, first, rows, kMatrices, Width<T>(problem.units)),
        p_(problem),
        weights_(weights) {}

  void Run() {
    const int states = StateCount(p_.cell);
    Prepare();
    for (int k = 0; k < states; ++k) this->LoadRows(later_[k], p_.of_last[k], 0, units_);
    for (step_ = p_.steps - 1; step_ >= 0; --step_) {
      if (p_.of_sequence) {
        this->LoadRows(loaded_, p_.of_sequence, step_ * units_, p_.steps * units_);
        for (Index i = 0; i < size_; ++i) later_[0][i] += loaded_[i];
      }
      p_.cell == kLstm ? StepLstm() : p_.cell == kGru ? StepGru() : StepResetAfterGru();
      for (int k = 0; k < states; ++k) {
        this->WhereSkipped(step_, earlier_[k], later_[k]);
        std::swap(earlier_[k], later_[k]);
      }
    }
    for (int k = 0; k < states; ++k) this->StoreRows(p_.of_first[k], later_[k], 0, units_);
  }

 private:
  static constexpr int kMatrices = 2 * kMaxStates + 3;

  void Prepare() {
    for (V*& matrix : later_) matrix = this->Take(size_);
    for (V*& matrix : earlier_) matrix = this->Take(size_);
    loaded_ = this->Take(size_), of_read_ = this->Take(size_), inner_ = this->Take(size_);
    this->TakeMasks(masks_, p_.recurrent_masks, units_);
    zeros_ = this->Take(width_);
    for (Index j = 0; j < width_; ++j) zeros_[j] = V{};
  }

  // Valid until the next call.
  V* Slope(int slope) {
    this->LoadRows(loaded_, p_.slopes[slope], step_ * p_.batch * units_, units_);
    return loaded_;
  }

  void Scale(int slope, const V* factor, V* result) {
    const V* slopes = Slope(slope);
    for (Index i = 0; i < size_; ++i) result[i] = slopes[i] * factor[i];
  }

  // Gives out the gradient of a sum, and leaves it in `loaded_`.
  void OfSum(int sum, int slope, const V* factor) {
    Scale(slope, factor, loaded_);
    this->WhereSkipped(step_, loaded_, nullptr);
    const auto to = p_.of_sums[sum];
    this->StoreRows(to.data, loaded_, step_ * to.stride, p_.steps * to.stride);
  }

  // Adds to `of_value` what reaches it through a gate, whose sum has its slope times `factor`.
  void Through(int gate, const V* factor, V* of_value) {
    OfSum(gate, gate, factor);
    if (const V* masks = masks_[gate]) {
      Multiply<T>({zeros_, 0}, loaded_, rows_, weights_.transposed, gate, of_read_);
      for (Index i = 0; i < size_; ++i) of_value[i] += of_read_[i] * masks[i];
    } else {
      Multiply<T>({of_value, width_}, loaded_, rows_, weights_.transposed, gate, of_value);
    }
  }

  void StepLstm() {
    const V *dh = later_[0], *h_by_c = Slope(5);
    V* dc = inner_;
    for (Index i = 0; i < size_; ++i)
      dc[i] = later_[1][i] + dh[i] * h_by_c[i], earlier_[0][i] = V{};
    for (int gate = 0; gate < 4; ++gate) Through(gate, gate < 3 ? dc : dh, earlier_[0]);
    Scale(4, dc, earlier_[1]);
  }

  void StepGru() {
    const V* dh = later_[0];
    V* of_reset = inner_;
    for (Index i = 0; i < size_; ++i) of_reset[i] = V{};
    Through(2, dh, of_reset);
    Scale(3, dh, earlier_[0]);
    const V* r = Slope(4);
    for (Index i = 0; i < size_; ++i) earlier_[0][i] += r[i] * of_reset[i];
    Through(0, dh, earlier_[0]);
    Through(1, of_reset, earlier_[0]);
  }

  void StepResetAfterGru() {
    const V* dh = later_[0];
    Scale(3, dh, earlier_[0]);
    for (int gate = 0; gate < 3; ++gate) Through(gate, dh, earlier_[0]);
    OfSum(3, 4, dh);
  }

  const Backward<T>& p_;
  const BackwardWeights<T>& weights_;
  Index step_;
  V *later_[kMaxStates], *earlier_[kMaxStates];  // the state's gradients, around this step
  V *loaded_, *of_read_, *inner_, *masks_[kMaxGates], *zeros_;
};

template <typename T>
bool RunBackward(const Backward<T>& problem, const Threads& threads) {
  return RunShards<BackwardShard<T>>(problem, BackwardWeights<T>(problem), problem.units, threads);
}
