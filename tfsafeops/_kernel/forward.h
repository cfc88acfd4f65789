// The steps of recurrence/equations.py, with the same slopes in the same order. See loops.h.

// The inputs of about so many rows are projected at once, for each reading of the kernel.
constexpr Index kProjectedRows = 96;

template <typename T>
struct ForwardWeights {
  explicit ForwardWeights(const Forward<T>& problem)
      : kernel(GateCount(problem.cell), problem.features, problem.units),
        recurrent_kernel(GateCount(problem.cell), problem.units, problem.units) {}

  bool ok() const { return kernel.ok() && recurrent_kernel.ok(); }

  void Pack(const Forward<T>& problem, int gate) const {
    const Index units = problem.units, stride = GateCount(problem.cell) * units;
    if (problem.features) kernel.Pack(gate, problem.kernel + gate * units, stride);
    recurrent_kernel.Pack(gate, problem.recurrent_kernel + gate * units, stride);
  }

  const Packed<T> kernel, recurrent_kernel;
};

template <typename T>
class ForwardShard : public Shard<T> {
  using V = Vector<T>;
  using Shard<T>::first_;
  using Shard<T>::rows_;
  using Shard<T>::units_;
  using Shard<T>::width_;
  using Shard<T>::size_;

 public:
  ForwardShard(const Forward<T>& problem, const ForwardWeights<T>& weights, Index first, Index rows)
      : Shard<T>(
            problem, first, rows, kMatrices + kMaxGates * Span(problem, rows),
            (Span(problem, rows) + problem.input_masks.count) * rows * Width<T>(problem.features) +
                2 * kMaxGates * Width<T>(problem.units)),
        p_(problem),
        weights_(weights),
        span_(Span(problem, rows)) {}

  void Run() {
    const int states = StateCount(p_.cell);
    Prepare();
    for (int k = 0; k < states; ++k) this->LoadRows(state_[k], p_.first[k], 0, units_);
    for (Index step = 0; step < p_.steps; ++step) {
      if (step % span_ == 0) Project(step, std::min(span_, p_.steps - step));
      for (int gate = 0; gate < kMaxGates; ++gate) {
        sums_[gate] = shares_[gate] + step % span_ * size_;
      }
      p_.cell == kLstm ? StepLstm() : p_.cell == kGru ? StepGru() : StepResetAfterGru();
      if (p_.values[0]) Record(step);
      for (int k = 0; k < states; ++k) {
        this->WhereSkipped(step, next_[k], state_[k]);
        std::swap(state_[k], next_[k]);
      }
      if (p_.sequence) this->StoreRows(p_.sequence, state_[0], step * units_, p_.steps * units_);
    }
    for (int k = 0; k < states; ++k) this->StoreRows(p_.last[k], state_[k], 0, units_);
  }

 private:
  static constexpr int kMatrices = 2 * kMaxStates + kMaxSlopes + 2;

  static Index Span(const Forward<T>& problem, Index rows) {
    return std::max<Index>(1, std::min(problem.steps, kProjectedRows / rows));
  }

  void Prepare() {
    for (V*& matrix : state_) matrix = this->Take(size_);
    for (V*& matrix : next_) matrix = this->Take(size_);
    for (V*& matrix : slopes_) matrix = this->Take(size_);
    for (V*& matrices : shares_) matrices = this->Take(span_ * size_);
    read_ = this->Take(size_), inner_ = this->Take(size_);
    inputs_ = this->Take(span_ * rows_ * Width<T>(p_.features));
    this->TakeMasks(input_masks_, p_.input_masks, p_.features);
    this->TakeMasks(masks_, p_.recurrent_masks, units_);
    for (int gate = 0; gate < GateCount(p_.cell); ++gate) {
      bias_[gate] = TakeBias(p_.bias, gate);
      recurrent_bias_ = TakeBias(p_.recurrent_bias, gate);
      for (Index j = 0; gate < 2 && j < width_; ++j) bias_[gate][j] += recurrent_bias_[j];
    }
  }

  V* TakeBias(const T* bias, int gate) {
    V* row = this->Take(width_);
    for (Index j = 0; j < width_; ++j) row[j] = V{};
    if (bias) Load(row, bias + gate * units_, units_);
    return row;
  }

  // Gives each gate the inputs' share, with the bias, for `count` steps.
  void Project(Index step, Index count) {
    const Index features = p_.features, width = Width<T>(features);
    for (int gate = 0; gate < GateCount(p_.cell); ++gate) {
      const V* masks = input_masks_[gate];
      for (Index k = 0; (gate == 0 || p_.input_masks.count > 1) && k < count * rows_; ++k) {
        const Index row = k % rows_, place = (first_ + row) * p_.steps + step + k / rows_;
        V* read = inputs_ + k * width;
        Load(read, p_.inputs + place * features, features);
        for (Index j = 0; masks && j < width; ++j) read[j] *= masks[row * width + j];
      }
      Multiply<T>({bias_[gate], 0}, inputs_, count * rows_, weights_.kernel, gate, shares_[gate]);
    }
  }

  // result = start + (value * the gate's mask) * the gate's recurrent kernel
  void Recur(Rows<T> start, const V* value, int gate, V* result) {
    if (const V* masks = masks_[gate]) {
      for (Index i = 0; i < size_; ++i) read_[i] = value[i] * masks[i];
      value = read_;
    }
    Multiply<T>(start, value, rows_, weights_.recurrent_kernel, gate, result);
  }

  const V* Open(int gate, const V* value, Activation activation) {
    Recur({sums_[gate], width_}, value, gate, sums_[gate]);
    Activate<T>(activation, sums_[gate], slopes_[gate], size_);
    return sums_[gate];
  }

  void StepLstm() {
    const V *h = state_[0], *c = state_[1];
    const V *input = Open(0, h, p_.gate), *forget = Open(1, h, p_.gate);
    const V *candidate = Open(2, h, p_.activation), *output = Open(3, h, p_.gate);
    V *shown = next_[0], *new_c = next_[1];
    for (Index i = 0; i < size_; ++i) {
      shown[i] = new_c[i] = forget[i] * c[i] + input[i] * candidate[i];
      slopes_[0][i] *= candidate[i], slopes_[1][i] *= c[i], slopes_[2][i] *= input[i];
      slopes_[4][i] = forget[i];
    }
    Activate<T>(p_.activation, shown, slopes_[5], size_);
    for (Index i = 0; i < size_; ++i) {
      slopes_[3][i] *= shown[i], slopes_[5][i] *= output[i];
      shown[i] *= output[i];
    }
  }

  void StepGru() {
    const V *h = state_[0], *z = Open(0, h, p_.gate), *r = Open(1, h, p_.gate);
    for (Index i = 0; i < size_; ++i) {
      inner_[i] = r[i] * h[i];
      slopes_[1][i] *= h[i], slopes_[4][i] = r[i];
    }
    Mix(z, Open(2, inner_, p_.activation), slopes_[2]);
  }

  void StepResetAfterGru() {
    const V *h = state_[0], *z = Open(0, h, p_.gate), *r = Open(1, h, p_.gate);
    V *candidate = sums_[2], *by_share = slopes_[4];
    Recur({recurrent_bias_, 0}, h, 2, inner_);
    for (Index i = 0; i < size_; ++i) candidate[i] += r[i] * inner_[i];
    Activate<T>(p_.activation, candidate, by_share, size_);
    Mix(z, candidate, by_share);
    for (Index i = 0; i < size_; ++i) {
      slopes_[1][i] *= by_share[i] * inner_[i], slopes_[2][i] = by_share[i] * r[i];
    }
  }

  // A GRU's next state is z * h + (1 - z) * candidate.
  void Mix(const V* z, const V* candidate, V* by_candidate) {
    for (Index i = 0; i < size_; ++i) {
      const V gap = state_[0][i] - candidate[i];
      next_[0][i] = candidate[i] + z[i] * gap;
      slopes_[0][i] *= gap, by_candidate[i] *= T(1) - z[i], slopes_[3][i] = z[i];
    }
  }

  void Record(Index step) {
    for (int k = 0; k < ProductCount(p_.cell); ++k) {
      this->StoreRows(p_.values[k], k ? inner_ : state_[0], step * units_, p_.steps * units_);
    }
    for (int k = 0; k < SlopeCount(p_.cell); ++k) {
      this->StoreRows(p_.slopes[k], slopes_[k], step * p_.batch * units_, units_);
    }
  }

  const Forward<T>& p_;
  const ForwardWeights<T>& weights_;
  const Index span_;  // the steps that are projected at once
  V *state_[kMaxStates], *next_[kMaxStates], *slopes_[kMaxSlopes];
  V *inputs_, *shares_[kMaxGates];  // for `span_` steps
  V* sums_[kMaxGates];              // this step's part of `shares_`
  V *read_, *inner_;                // a masked value; what a GRU's reset gate reads or gives
  V *input_masks_[kMaxGates], *masks_[kMaxGates], *bias_[kMaxGates];
  V* recurrent_bias_;  // the candidate's; the others are part of `bias_`
};

template <typename T>
bool RunForward(const Forward<T>& problem, const Threads& threads) {
  const Index depth = problem.features + problem.units;
  return RunShards<ForwardShard<T>>(problem, ForwardWeights<T>(problem), depth, threads);
}
