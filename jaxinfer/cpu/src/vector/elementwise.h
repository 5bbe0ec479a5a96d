// Gates and the soft cap. A value's result does not depend on where in a run it lies.
#pragma once

void sigmoid_gate(const float* x, const float* gate, int64_t size, float* out) {
  for (int64_t i = 0; i < size; i += kLanes)
    store_some(out + i, size - i, times_sigmoid(load_some(x + i, size - i), load_some(gate + i, size - i)));
}

void gelu_gate(const float* x, const float* gate, int64_t size, float* out) {
  for (int64_t i = 0; i < size; i += kLanes)
    store_some(out + i, size - i, load_some(x + i, size - i) * gelu(load_some(gate + i, size - i)));
}

void soft_cap(const float* x, float cap, int64_t size, float* out) {
  for (int64_t i = 0; i < size; i += kLanes) {  // tanh(u) = 2 sigmoid(2u) - 1
    const Floats twice = load_some(x + i, size - i) * (2 / cap);
    store_some(out + i, size - i, times_sigmoid(all(2 * cap), twice) - cap);
  }
}
