#pragma once

#include "graph/primitive.h"

// The errors that only an array's values can show, in the same words on every device.
namespace lazulite {

// Python sees it as both a ValueError and a RuntimeError.
class [[gnu::visibility("default")]] Unsupported : public std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

[[noreturn]] inline void refuse_index(Op op, int64_t index, int64_t axis, int64_t size) {
  fail<OutOfRange>(name_of(op), "Index ", index, " is out of range for axis ", axis, " of size ",
                   size, ".");
}

[[noreturn]] inline void refuse_start(Op op, int64_t start, int64_t block_size, int64_t axis,
                                      int64_t size) {
  fail<OutOfRange>(name_of(op), "A block of size ", block_size, " that starts at ", start,
                   " does not fit axis ", axis, " of size ", size, ".");
}

[[noreturn]] inline void refuse_target(int64_t target, int64_t classes) {
  fail<OutOfRange>("cross_entropy", "The target ", target, " is not one of ", classes, " classes.");
}

[[noreturn]] inline void refuse_length(int64_t length, int64_t keys) {
  fail<OutOfRange>("attention", "The length ", length, " is outside the ", keys, " keys.");
}

// `role` is "row", "position" or "page".
[[noreturn]] inline void refuse_paging(const char* role, int64_t index, int64_t count) {
  fail<OutOfRange>("paged_attention", "The ", role, " ", index, " is out of range: there are ",
                   count, " ", role, "s.");
}

}  // namespace lazulite
