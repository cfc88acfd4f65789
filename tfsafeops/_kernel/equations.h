// The steps of _recurrence/equations.py, with the same slopes in the same order. See loops.h.

template <typename T>
void ForwardShard<T>::Advance() {
  p_.cell == kLstm ? StepLstm() : p_.cell == kGru ? StepGru() : StepResetAfterGru();
  if (p_.values[0]) Record();
  for (int k = 0; k < StateCount(p_.cell); ++k) {
    const Extent extent = this->OfState(k);
    V *&old = state_[k], *&next = next_[k];
    if (const V* z = this->AtStep(p_.extras.zoneout[k], extent)) {
      for (Index i = 0; i < extent.size; ++i) next[i] = z[i] * old[i] + (T(1) - z[i]) * next[i];
    }
    this->WhereSkipped(next, extent, old);
    std::swap(old, next);
    if (k == 0 && p_.sequence) this->StoreInSequence(p_.sequence, old, extent);
    this->MaskAtStep(old, extent, p_.extras.state_masks[k]);
  }
}

template <typename T>
void BackwardShard<T>::Retreat() {
  const int states = StateCount(p_.cell);
  for (int k = 0; k < states; ++k) {
    const Extent extent = this->OfState(k);
    V *later = later_[k], *given = given_[k] = later;
    this->MaskAtStep(later, extent, p_.extras.state_masks[k]);
    if (k == 0 && p_.of_sequence) {
      this->LoadRows(of_read_, extent, p_.of_sequence, step_ * p_.outputs, p_.steps * p_.outputs);
      for (Index i = 0; i < extent.size; ++i) later[i] += of_read_[i];
    }
    if (p_.present || p_.extras.zoneout[k]) {  // then `later` is needed again
      std::copy_n(later, extent.size, given = given_[k] = copies_[k]);
    }
    this->WhereSkipped(given, extent, nullptr);
    if (const V* z = this->AtStep(p_.extras.zoneout[k], extent)) {
      for (Index i = 0; i < extent.size; ++i) given[i] *= T(1) - z[i];
    }
  }
  p_.cell == kLstm ? StepLstm() : p_.cell == kGru ? StepGru() : StepResetAfterGru();
  for (int k = 0; k < states; ++k) {
    const Extent extent = this->OfState(k);
    if (const V* z = this->AtStep(p_.extras.zoneout[k], extent)) {
      for (Index i = 0; i < extent.size; ++i) earlier_[k][i] += z[i] * later_[k][i];
    }
    this->WhereSkipped(earlier_[k], extent, later_[k]);
    std::swap(earlier_[k], later_[k]);
  }
}

// A gate. If the cell has peepholes, one of them adds `c`.
template <typename T>
Vector<T>* ForwardShard<T>::Open(int gate, const V* value, Activation activation, const V* c) {
  V* sums = sums_[gate];
  Recur({sums, u_.width}, value, gate, sums);
  Normalize(gate, sums);
  if (c && p_.extras.peepholes) {
    const V* weights = this->Peephole(gate);
    this->ForEach([=](Index i, Index column) { sums[i] += weights[column] * c[i]; });
    Note(c, u_);
  }
  Activate<T>(activation, sums, slopes_[gate], u_.size);
  return sums;
}

// Adds to `of_value` what reaches it through a gate, whose sum has its slope times `factor`.
template <typename T>
void BackwardShard<T>::Through(int gate, const V* factor, V* of_value, bool peeps) {
  Scale(gate, factor, of_sum_);
  if (peeps && p_.extras.peepholes) {
    V* total = of_peepholes_[PeepholeOf(gate)];
    const V* c = Recall(u_);
    for (Index i = 0; i < u_.size; ++i) total[i] += of_sum_[i] * c[i];
  }
  Unnormalize(gate, of_sum_);
  ThroughSum(gate, of_value);
}

template <typename T>
void ForwardShard<T>::StepLstm() {
  const V *h = state_[0], *c = state_[1];
  const V *input = Open(0, h, p_.gate, c), *forget = Open(1, h, p_.gate, c);
  const V* candidate = Dropped(Open(2, h, p_.activation), slopes_[2]);
  V *shown = p_.extras.projection ? inner_ : next_[0], *new_c = next_[1];
  V *c_by_c = slopes_[4], *h_by_c = slopes_[5];
  for (Index i = 0; i < u_.size; ++i) {
    new_c[i] = forget[i] * c[i] + input[i] * candidate[i];
    slopes_[0][i] *= candidate[i], slopes_[1][i] *= c[i], slopes_[2][i] *= input[i];
    c_by_c[i] = forget[i];
  }
  Normalize(4, new_c);
  Clip(new_c, u_, p_.extras.cell_clip);
  const V* output = Open(3, h, p_.gate, new_c);
  std::copy_n(new_c, u_.size, shown);
  Activate<T>(p_.activation, shown, h_by_c, u_.size);
  for (Index i = 0; i < u_.size; ++i) {
    slopes_[3][i] *= shown[i], h_by_c[i] *= output[i];
    shown[i] *= output[i];
  }
  if (p_.extras.peepholes) {
    this->ForEach([&](Index i, Index column) {
      for (int gate : {0, 1}) c_by_c[i] += slopes_[gate][i] * this->Peephole(gate)[column];
      h_by_c[i] += slopes_[3][i] * this->Peephole(3)[column];
    });
  }
  if (p_.extras.projection) {
    Multiply<T>({zeros_, 0}, shown, rows_, weights_.projection, 0, next_[0]);
    Clip(next_[0], h_, p_.extras.projection_clip);
  }
}

template <typename T>
void BackwardShard<T>::StepLstm() {
  V *dh = given_[0], *dc = given_[1];
  if (p_.extras.projection) {
    Unclip(dh, h_, p_.extras.projection_clip);
    this->StoreInSequence(p_.of_other, dh, h_);
    Multiply<T>({zeros_, 0}, dh, rows_, weights_.projection, 0, inner_);
    dh = inner_;
  }
  std::fill_n(earlier_[0], h_.size, V{});
  Through(3, dh, earlier_[0], true);
  const V* h_by_c = Slope(5);
  for (Index i = 0; i < u_.size; ++i) dc[i] += dh[i] * h_by_c[i];
  Unclip(dc, u_, p_.extras.cell_clip);
  Unnormalize(4, dc);
  for (int gate : {2, 1, 0}) Through(gate, dc, earlier_[0], gate < 2);
  Scale(4, dc, earlier_[1]);
}

template <typename T>
void ForwardShard<T>::StepGru() {
  const V *h = state_[0], *z = Open(0, h, p_.gate), *r = Open(1, h, p_.gate);
  for (Index i = 0; i < u_.size; ++i) {
    inner_[i] = r[i] * h[i];
    slopes_[1][i] *= h[i], slopes_[4][i] = r[i];
  }
  Mix(z, Dropped(Open(2, inner_, p_.activation), slopes_[2]), slopes_[2]);
}

template <typename T>
void BackwardShard<T>::StepGru() {
  const V* dh = given_[0];
  V* of_reset = inner_;
  std::fill_n(of_reset, u_.size, V{});
  Through(2, dh, of_reset);
  Scale(3, dh, earlier_[0]);
  const V* r = Slope(4);
  for (Index i = 0; i < u_.size; ++i) earlier_[0][i] += r[i] * of_reset[i];
  Through(1, of_reset, earlier_[0]);
  Through(0, dh, earlier_[0]);
}

template <typename T>
void ForwardShard<T>::StepResetAfterGru() {
  const V *h = state_[0], *z = Open(0, h, p_.gate), *r = Open(1, h, p_.gate);
  V *candidate = sums_[2], *by_total = slopes_[4];
  Recur({recurrent_bias_, 0}, h, 2, inner_);
  for (Index i = 0; i < u_.size; ++i) candidate[i] += r[i] * inner_[i];
  Normalize(2, candidate);
  Activate<T>(p_.activation, candidate, by_total, u_.size);
  Mix(z, Dropped(candidate, by_total), by_total);
  for (Index i = 0; i < u_.size; ++i) {
    // No slope reaches across a norm, so with one these two end at its input.
    const V rest = p_.extras.gains ? V{} + T(1) : by_total[i];
    slopes_[1][i] *= rest * inner_[i], slopes_[2][i] = rest * r[i];
  }
}

template <typename T>
void BackwardShard<T>::StepResetAfterGru() {
  const V *dh = given_[0], *factor = p_.extras.gains ? inner_ : dh;
  Scale(3, dh, earlier_[0]);
  Scale(4, dh, inner_);
  Unnormalize(2, inner_);
  this->StoreInSequence(p_.of_other, inner_, u_);
  Scale(2, factor, of_sum_);
  ThroughSum(2, earlier_[0]);
  Through(1, factor, earlier_[0]);
  Through(0, dh, earlier_[0]);
}

// A GRU's next state is z * h + (1 - z) * candidate.
template <typename T>
void ForwardShard<T>::Mix(const V* z, const V* candidate, V* by_candidate) {
  for (Index i = 0; i < u_.size; ++i) {
    const V gap = state_[0][i] - candidate[i];
    next_[0][i] = candidate[i] + z[i] * gap;
    slopes_[0][i] *= gap, by_candidate[i] *= T(1) - z[i], slopes_[3][i] = z[i];
  }
}

template <typename T>
const Vector<T>* ForwardShard<T>::Dropped(V* candidate, V* slopes) {
  if (const V* masks = this->AtStep(p_.extras.candidate_masks, u_)) {
    for (Index i = 0; i < u_.size; ++i) candidate[i] *= masks[i], slopes[i] *= masks[i];
  }
  return candidate;
}

template <typename T>
void ForwardShard<T>::Clip(V* values, Extent extent, const T* limit) {
  if (!limit) return;
  V* inside = read_;
  for (Index i = 0; i < extent.size; ++i) {
    const V clipped = Clamped<T>(values[i], -*limit, *limit);
    inside[i] = clipped == values[i] ? V{} + T(1) : V{};
    values[i] = clipped;
  }
  Note(inside, extent);
}

template <typename T>
void BackwardShard<T>::Unclip(V* gradients, Extent extent, const T* limit) {
  if (!limit) return;
  const V* inside = Recall(extent);
  for (Index i = 0; i < extent.size; ++i) gradients[i] *= inside[i];
}

template <typename T>
void ForwardShard<T>::Normalize(int norm, V* values) {
  if (!p_.extras.gains) return;
  V* scales = read_;
  for (Index row = 0; row < rows_; ++row) {
    V* x = values + row * u_.width;
    const T mean = this->Mean([=](Index j) { return x[j]; });
    const T variance = this->Mean([=](Index j) { return (x[j] - mean) * (x[j] - mean); });
    const T scale = scales[row][0] = T(1) / std::sqrt(variance + T(1e-12));
    for (Index j = 0; j < u_.width; ++j) x[j] = (x[j] - mean) * scale;
  }
  Note(scales, this->Of(1));
  Note(values, u_);
  const V *gains = this->gains_[norm], *shifts = this->shifts_[norm];
  this->ForEach([=](Index i, Index j) { values[i] = values[i] * gains[j] + shifts[j]; });
}

template <typename T>
void BackwardShard<T>::Unnormalize(int norm, V* gradients) {
  if (!p_.extras.gains) return;
  const V *normals = Recall(u_), *gains = this->gains_[norm];
  V *of_gains = of_gains_[norm], *of_shifts = of_shifts_[norm];
  this->ForEach([=](Index i, Index column) {
    of_gains[i] += gradients[i] * normals[i], of_shifts[i] += gradients[i];
    gradients[i] *= gains[column];
  });
  for (Index start = 0; start < u_.size; start += u_.width) {
    V* d = gradients + start;
    const V* normal = normals + start;
    const T mean = this->Mean([=](Index j) { return d[j]; });
    const T along = this->Mean([=](Index j) { return d[j] * normal[j]; });
    for (Index j = 0; j < u_.width; ++j) d[j] -= mean + normal[j] * along;
  }
  const V* scales = Recall(this->Of(1));
  for (Index row = 0; row < rows_; ++row) {
    for (Index j = 0; j < u_.width; ++j) gradients[row * u_.width + j] *= scales[row][0];
  }
}
