#include <vector>

#include "cpu/gemm.h"
#include "cpu/kernels.h"
#include "cpu/recurrence_loops.h"
#include "cpu/strided.h"
#include "runtime/interrupt.h"

namespace lazulite::cpu {
namespace {

// Finds the input pixel under each tap of the kernel.
class Taps {
 public:
  static constexpr int64_t kPadding = -1;

  explicit Taps(const Call& call)
      : geometry_(call.arguments<args::Convolution>()),
        input_(call.input(0).shape),
        kernel_(call.input(1).shape),
        output_(call.output().shape),
        count_(product(kernel_, 1, kernel_.size() - 1)) {}

  int64_t count() const { return count_; }

  // For output pixel `pixel`, counted over the whole batch, the input pixel of each tap.
  void locate(int64_t pixel, int64_t* sources) const {
    int64_t found = 1, pixels_inside = 1;
    sources[0] = 0;
    // From the last axis outwards, each axis repeats the table so far once for each of its taps.
    for (size_t axis = input_.size() - 2; axis > 0; --axis) {
      for (int64_t tap = kernel_[axis]; tap-- > 0;) {
        const int64_t place = place_of(axis, pixel % output_[axis], tap);
        for (int64_t i = 0; i < found; ++i) {
          const bool is_padding = place == kPadding || sources[i] == kPadding;
          sources[tap * found + i] = is_padding ? kPadding : sources[i] + place * pixels_inside;
        }
      }
      found *= kernel_[axis];
      pixels_inside *= input_[axis];
      pixel /= output_[axis];
    }
    for (int64_t i = 0; i < count_; ++i) {
      if (sources[i] != kPadding) sources[i] += pixel * pixels_inside;
    }
  }

 private:
  int64_t place_of(size_t axis, int64_t output_place, int64_t tap) const {
    const size_t spatial = axis - 1;
    if (geometry_.flip) tap = kernel_[axis] - 1 - tap;
    int64_t place = output_place * geometry_.stride[spatial] - geometry_.padding_low[spatial] +
                    tap * geometry_.kernel_dilation[spatial];
    if (const int64_t dilation = geometry_.input_dilation[spatial]; dilation > 1) {
      if (place % dilation != 0) return kPadding;
      place /= dilation;
    }
    return place >= 0 && place < input_[axis] ? place : kPadding;
  }

  const args::Convolution& geometry_;
  const Dims &input_, &kernel_, &output_;
  const int64_t count_;
};

// Each output channel reads one input channel, so the channels make the vectors.
template <typename T>
void convolve_depthwise(const Tensor& result, const Tensor& input, const Tensor& weight,
                        const Taps& taps) {
  const int64_t channels = result.size(-1);
  const Tensor by_tap = row_major(with_axis_last(weight, 0));
  const int64_t work = taps.count() * channels;
  parallel_ranges(result.size() / channels, work, [&](int64_t begin, int64_t end) {
    const Scratch<int64_t> sources(taps.count());
    const Scratch<const T*> rows(taps.count()), weights(taps.count());
    InterruptPacer pacer;
    for (int64_t pixel = begin; pixel < end; ++pixel) {
      pacer.advance(work);
      taps.locate(pixel, sources.data());
      int64_t inside = 0;
      for (int64_t tap = 0; tap < taps.count(); ++tap) {
        if (sources[tap] == Taps::kPadding) continue;
        rows[inside] = input.as<T>() + sources[tap] * channels;
        weights[inside++] = by_tap.as<T>() + tap * channels;
      }
      loops().recurrences.of<T>().weigh_taps(result.as<T>() + pixel * channels, rows.data(),
                                             weights.data(), inside, channels);
    }
  });
}

// Unfolds a few output pixels at a time into rows, which are multiplied by the weights.
template <typename T>
void convolve_unfolding(const Tensor& result, const Tensor& input, const Tensor& weight,
                        const Taps& taps, int64_t groups) {
  constexpr int64_t kUnfoldedElements = 1 << 18;
  const int64_t channels = weight.size(-1), filters = weight.size(0) / groups;
  const int64_t depth = taps.count() * channels, pixels = result.size() / weight.size(0);
  const int64_t batch = std::clamp<int64_t>(kUnfoldedElements / depth, 12, 192);
  const Matrix outputs = Matrix::dense(result.as<T>(), pixels, weight.size(0));
  const Matrix weights = Matrix::dense(weight.as<T>(), weight.size(0), depth);

  parallel_ranges(pixels, depth * groups * (filters / 4 + 2), [&](int64_t begin, int64_t end) {
    const Scratch<int64_t> sources(std::min(batch, end - begin) * taps.count());
    const Scratch<T> unfolded(std::min(batch, end - begin) * depth);
    for (int64_t first = begin; first < end; first += batch) {
      stop_if_interrupted();
      const int64_t rows = std::min(batch, end - first);
      for (int64_t i = 0; i < rows; ++i) taps.locate(first + i, &sources[i * taps.count()]);
      for (int64_t group = 0; group < groups; ++group) {
        for (int64_t i = 0; i < rows * taps.count(); ++i) {
          T* target = &unfolded[i * channels];
          if (sources[i] == Taps::kPadding) {
            std::fill_n(target, channels, T(0));
          } else {
            std::copy_n(input.as<T>() + (sources[i] * groups + group) * channels, channels, target);
          }
        }
        multiply_here<T>(outputs.row_block(first, rows).column_block(group * filters, filters),
                         Matrix::dense(unfolded.data(), rows, depth),
                         weights.row_block(group * filters, filters).transposed(), false);
      }
    }
  });
}

}  // namespace

void convolution(const Call& call) {
  Tensor& result = call.output();
  result.allocate();
  if (result.size() == 0) return;
  // With no channels, the taps may be too many even to list.
  if (call.input(1).size() == 0) {
    std::fill_n(result.data, result.bytes(), std::byte{0});
    return;
  }
  const Tensor sums = wide_target(result);
  const Tensor input = row_major(call.input(0), sums.dtype);
  const Tensor weight = row_major(call.input(1), sums.dtype);
  const int64_t groups = call.arguments<args::Convolution>().groups;
  const Taps taps(call);
  dispatch_real(result.dtype, [&]<typename T>() {
    if (weight.size(-1) == 1 && weight.size(0) == groups) {
      convolve_depthwise<T>(sums, input, weight, taps);
    } else {
      convolve_unfolding<T>(sums, input, weight, taps, groups);
    }
  });
  cast_into(result, sums);
}

}  // namespace lazulite::cpu
