// The loop forward, around the steps of equations.h. See loops.h.

// The inputs of about so many rows are multiplied at once, for each reading of the kernel.
constexpr Index kSharedRows = 96;

template <typename T>
struct ForwardWeights {
  explicit ForwardWeights(const Forward<T>& problem)
      : kernel(GateCount(problem.cell), problem.features, problem.units),
        recurrent_kernel(GateCount(problem.cell), problem.outputs, problem.units),
        projection(!!problem.extras.projection, problem.units, problem.outputs) {}

  bool ok() const { return kernel.ok() && recurrent_kernel.ok() && projection.ok(); }

  void Pack(const Forward<T>& problem, int gate) const {
    const Index units = problem.units, stride = GateCount(problem.cell) * units;
    if (problem.features) kernel.Pack(gate, problem.kernel + gate * units, stride);
    recurrent_kernel.Pack(gate, problem.recurrent_kernel + gate * units, stride);
  }

  void PackProjection(const Forward<T>& problem) const {
    projection.Pack(0, problem.extras.projection, problem.outputs);
  }

  const Packed<T> kernel, recurrent_kernel, projection;
};

template <typename T>
class ForwardShard : Shard<T> {
  using V = Vector<T>;
  using Shard<T>::first_;
  using Shard<T>::rows_;
  using Shard<T>::u_;
  using Shard<T>::h_;
  using Shard<T>::step_;
  using Shard<T>::zeros_;
  using Shard<T>::Take;

 public:
  ForwardShard(const Forward<T>& problem, const ForwardWeights<T>& weights, Index first, Index rows)
      : Shard<T>(problem, first, rows),
        p_(problem),
        weights_(weights),
        span_(std::max<Index>(1, std::min(problem.steps, kSharedRows / rows))) {
    for (int k = 0; k < StateCount(p_.cell); ++k) {
      state_[k] = Take(this->OfState(k).size), next_[k] = Take(this->OfState(k).size);
    }
    for (V*& matrix : slopes_) matrix = Take(u_.size);
    read_ = Take(this->widest_.size), inner_ = Take(u_.size);
    inputs_ = Take(span_ * this->Of(p_.features).size);
    this->TakeMasks(input_masks_, p_.input_masks, this->Of(p_.features));
    for (int gate = 0; gate < GateCount(p_.cell); ++gate) {
      shares_[gate] = Take(span_ * u_.size), bias_[gate] = this->Part(p_.bias, gate);
      recurrent_bias_ = this->Part(p_.recurrent_bias, gate);
      for (Index j = 0; gate < 2 && j < u_.width; ++j) bias_[gate][j] += recurrent_bias_[j];
    }
  }

  void Run() {
    for (int k = 0; k < StateCount(p_.cell); ++k) {
      this->LoadRows(state_[k], this->OfState(k), p_.first[k], 0, p_.StateSize(k));
    }
    for (step_ = 0; step_ < p_.steps; ++step_) {
      if (step_ % span_ == 0) ShareInputs(std::min(span_, p_.steps - step_));
      for (int gate = 0; gate < GateCount(p_.cell); ++gate) {
        sums_[gate] = shares_[gate] + step_ % span_ * u_.size;
      }
      noted_ = 0;
      Advance();
    }
    for (int k = 0; k < StateCount(p_.cell); ++k) {
      this->StoreRows(p_.last[k], state_[k], this->OfState(k), 0, p_.StateSize(k));
    }
  }

 private:
  // In equations.h.
  void Advance();
  void StepLstm();
  void StepGru();
  void StepResetAfterGru();
  V* Open(int gate, const V* value, Activation activation, const V* c = nullptr);
  void Mix(const V* z, const V* candidate, V* by_candidate);
  const V* Dropped(V* candidate, V* slopes);
  void Clip(V* values, Extent extent, const T* limit);
  void Normalize(int norm, V* values);

  // Gives each gate the inputs' share, with the bias, for `count` steps.
  void ShareInputs(Index count) {
    const Index features = p_.features, width = Width<T>(features);
    for (int gate = 0; gate < GateCount(p_.cell); ++gate) {
      const V* masks = input_masks_[gate];
      for (Index k = 0; (gate == 0 || p_.input_masks.count > 1) && k < count * rows_; ++k) {
        const Index row = k % rows_, place = (first_ + row) * p_.steps + step_ + k / rows_;
        V* read = inputs_ + k * width;
        Load(read, p_.inputs + place * features, features);
        for (Index j = 0; masks && j < width; ++j) read[j] *= masks[row * width + j];
      }
      Multiply<T>({bias_[gate], 0}, inputs_, count * rows_, weights_.kernel, gate, shares_[gate]);
    }
  }

  // result = start + (value * the gate's mask) * the gate's recurrent kernel
  void Recur(Rows<T> start, const V* value, int gate, V* result) {
    if (const V* masks = this->masks_[gate]) {
      for (Index i = 0; i < h_.size; ++i) read_[i] = value[i] * masks[i];
      value = read_;
    }
    Multiply<T>(start, value, rows_, weights_.recurrent_kernel, gate, result);
  }

  void Note(const V* values, Extent extent) {
    const Index stride = p_.NoteColumns(), offset = step_ * p_.batch * stride + noted_;
    if (p_.notes) this->StoreRows(p_.notes, values, extent, offset, stride);
    noted_ += extent.columns;
  }

  void Record() {
    this->StoreInSequence(p_.values[0], state_[0], h_);
    if (p_.Values() > 1) this->StoreInSequence(p_.values[1], inner_, u_);
    for (int k = 0; k < SlopeCount(p_.cell); ++k) {
      this->StoreRows(p_.slopes[k], slopes_[k], u_, step_ * p_.batch * p_.units, p_.units);
    }
  }

  const Forward<T>& p_;
  const ForwardWeights<T>& weights_;
  const Index span_;  // the steps whose inputs are multiplied at once
  Index noted_;       // the columns of this step's notes so far
  V *state_[kMaxStates], *next_[kMaxStates], *slopes_[kMaxSlopes];
  V *inputs_, *shares_[kMaxGates];  // for `span_` steps
  V* sums_[kMaxGates];              // this step's part of `shares_`
  V* read_;                         // for whatever one function needs
  V* inner_;                        // what the projection reads, or a reset gate reads or gives
  V *input_masks_[kMaxGates], *bias_[kMaxGates];
  V* recurrent_bias_;  // the candidate's; the others are part of `bias_`
};

template <typename T>
bool RunForward(const Forward<T>& problem, const Threads& threads) {
  const Index depth = problem.features + problem.outputs;
  return RunShards<ForwardShard<T>>(problem, ForwardWeights<T>(problem), depth, threads);
}
