// One direction of a small recurrent layer with the default activations, gates in torch's order.
#include <torch/csrc/inductor/cpp_prefix.h>

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <vector>

namespace {

using Vec = at::vec::Vectorized<float>;
constexpr int64_t kLanes = Vec::size();

// Keep in step with `native.py`.
enum Cell { kLstm, kGruLinearBeforeReset, kGru, kRnn };

Vec sigmoid(Vec x) { return (Vec(1) + x.neg().exp()).reciprocal(); }

// Several times faster than `Vec::tanh`, and within 2e-7 of it.
Vec squash(Vec x) { return Vec(2) * sigmoid(x + x) - Vec(1); }

// A tile of `x @ weight.T + bias` that fits the registers. Rows of `out` are `stride` apart.
template <int kBatch, int kRows>
void tile(const float* x, const float* weight, const float* bias, float* out, int64_t width,
          int64_t stride) {
  Vec sums[kBatch][kRows];
#pragma GCC unroll 16
  for (int i = 0; i < kBatch * kRows; ++i) sums[i / kRows][i % kRows] = Vec(0);
  auto add = [&](int64_t k, int64_t count) C10_ALWAYS_INLINE_ATTRIBUTE {
#pragma GCC unroll 16
    for (int i = 0; i < kBatch * kRows; ++i) {
      const int b = i / kRows, r = i % kRows;
      sums[b][r] = at::vec::fmadd(Vec::loadu(x + b * width + k, count),
                                  Vec::loadu(weight + r * width + k, count), sums[b][r]);
    }
  };
  int64_t k = 0;
  for (; k + kLanes <= width; k += kLanes) add(k, kLanes);
  if (k < width) add(k, width - k);
#pragma GCC unroll 16
  for (int i = 0; i < kBatch * kRows; ++i) {
    const int b = i / kRows, r = i % kRows;
    out[b * stride + r] = bias[r] + at::vec::vec_reduce_all<float>(std::plus<Vec>(), sums[b][r]);
  }
}

template <int kRows>
void tiles(const float* x, const float* weight, const float* bias, float* out, int64_t batch,
           int64_t width, int64_t stride) {
  int64_t b = 0;
  for (; b + 4 <= batch; b += 4) {
    tile<4, kRows>(x + b * width, weight, bias, out + b * stride, width, stride);
  }
  for (; b < batch; ++b) {
    tile<1, kRows>(x + b * width, weight, bias, out + b * stride, width, stride);
  }
}

}  // namespace

// `h` and `c` are updated in place. Rows of `y` are `y_stride` apart.
extern "C" void kernel(const float* projected, const float* weight, const float* bias,
                       const int64_t* lengths, float* h, float* c, float* y, int64_t cell,
                       int64_t steps, int64_t batch, int64_t hidden, int64_t y_stride,
                       int64_t reverse) {
  const int64_t rows = hidden * (cell == kLstm ? 4 : cell == kRnn ? 1 : 3);
  std::vector<float> recalled(batch * rows), reset(batch * hidden);

  auto recall = [&](const float* x, int64_t row, int64_t end) {
    for (; row + 4 <= end; row += 4) {
      tiles<4>(x, weight + row * hidden, bias + row, &recalled[row], batch, hidden, rows);
    }
    for (; row < end; ++row) {
      tiles<1>(x, weight + row * hidden, bias + row, &recalled[row], batch, hidden, rows);
    }
  };

  for (int64_t count = 0; count < steps; ++count) {
    const int64_t step = reverse ? steps - 1 - count : count;
    const float* inputs = projected + step * batch * rows;
    auto for_each_lane_group = [&](auto body) {
      for (int64_t b = 0; b < batch; ++b) {
        for (int64_t k = 0; k < hidden && step < lengths[b]; k += kLanes) {
          const int64_t n = std::min(kLanes, hidden - k), first = b * rows + k;
          auto input = [&](int gate) { return Vec::loadu(inputs + first + gate * hidden, n); };
          auto state = [&](int gate) { return Vec::loadu(&recalled[first + gate * hidden], n); };
          body(b, k, n, input, state);
        }
      }
    };

    recall(h, 0, cell == kGru ? 2 * hidden : rows);
    if (cell == kGru) {
      for_each_lane_group([&](int64_t b, int64_t k, int64_t n, auto input, auto state) {
        const int64_t at = b * hidden + k;
        (sigmoid(input(0) + state(0)) * Vec::loadu(h + at, n)).store(&reset[at], n);
      });
      recall(reset.data(), 2 * hidden, rows);
    }
    for_each_lane_group([&](int64_t b, int64_t k, int64_t n, auto input, auto state) {
      const int64_t at = b * hidden + k;
      auto gate = [&](int index) { return input(index) + state(index); };
      Vec next;
      if (cell == kLstm) {
        const Vec kept = sigmoid(gate(1)) * Vec::loadu(c + at, n);
        const Vec memory = kept + sigmoid(gate(0)) * squash(gate(2));
        memory.store(c + at, n);
        next = sigmoid(gate(3)) * squash(memory);
      } else if (cell == kRnn) {
        next = squash(gate(0));
      } else {
        const Vec candidate =
            squash(cell == kGru ? gate(2) : input(2) + sigmoid(gate(0)) * state(2));
        next = candidate + sigmoid(gate(1)) * (Vec::loadu(h + at, n) - candidate);
      }
      next.store(h + at, n);
      next.store(y + (step * batch + b) * y_stride + k, n);
    });
  }
}
