#pragma once

#include "graph/primitive.h"

// Checks that several families of shape inference share.
namespace lazulite::infer {

inline void require_rank(const Query& query, const Type& type, int64_t least) {
  if (type.rank() < least) {
    fail(query.name, "Expected an array with at least ", least,
         " dimensions, but received the shape ", type.shape, ".");
  }
}

inline void require_floating(const Query& query, const Type& type) {
  if (!is_floating(type.dtype)) {
    fail(query.name, "Expected a real floating type, but received ", type.dtype, ".");
  }
}

inline void require_integer(const Query& query, const Type& type, const char* role) {
  if (!is_integer(type.dtype)) {
    fail(query.name, "The ", role, " must be integers, but their type is ", type.dtype, ".");
  }
}

inline void require_shape(const Query& query, const Type& type, const Dims& shape,
                          const char* role) {
  if (type.shape != shape) {
    fail(query.name, "The ", role, " must have the shape ", shape, ", not ", type.shape, ".");
  }
}

// The product of each row of the first input with the matrix that the last input chooses for it.
Types gathered_product(const Query& query, const Dims& stack);

}  // namespace lazulite::infer
