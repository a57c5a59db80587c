// Gather and scatter. The index arrays are first checked and summed into one offset for each pick.

#include "operations.h"

kernel void add_offsets(device const uchar* indices [[buffer(0)]],
                        device int64_t* picks [[buffer(1)]],
                        constant int64_t* walk [[buffer(2)]],
                        constant IndexedAxis& axis [[buffer(3)]],
                        device metal::atomic_uint* fault [[buffer(4)]],
                        uint group [[threadgroup_position_in_grid]],
                        uint member [[thread_index_in_threadgroup]]) {
  const int64_t pick = position_of(group, member);
  if (pick >= count_of(walk)) return;
  const int64_t index = index_at(indices, axis.type, offset_of(walk, pick));
  const int64_t offset = axis.is_first != 0 ? 0 : picks[pick];
  if (index < -axis.size || index >= axis.size) {
    report(fault, index, 0);
    picks[pick] = nowhere();
  } else if (offset != nowhere()) {
    picks[pick] = offset + (index < 0 ? index + axis.size : index) * axis.stride;
  }
}

// A place in what is selected, which has the shape (leading axes, picks, trailing axes).
struct Place {
  int64_t lead, pick, trail;
};

inline Place place_of(int64_t position, int64_t pick_count, constant int64_t* trailing) {
  const int64_t trail = take_digit(position, count_of(trailing));
  const int64_t pick = take_digit(position, pick_count);
  return Place{position, pick, trail};
}

template <typename Word>
kernel void gather_picks(device const Word* source [[buffer(0)]],
                         device Word* result [[buffer(1)]],
                         device const int64_t* picks [[buffer(2)]],
                         constant int64_t& pick_count [[buffer(3)]],
                         constant int64_t* leading [[buffer(4)]],
                         constant int64_t* trailing [[buffer(5)]],
                         uint group [[threadgroup_position_in_grid]],
                         uint member [[thread_index_in_threadgroup]]) {
  const int64_t position = position_of(group, member);
  const Place place = place_of(position, pick_count, trailing);
  if (place.lead >= count_of(leading) || picks[place.pick] == nowhere()) return;
  result[position] =
      source[offset_of(leading, place.lead) + picks[place.pick] + offset_of(trailing, place.trail)];
}

// `order` sorts the picks stably, and the first thread of each run of equal ones applies them all.
// That needs no atomics, serves every dtype, and gives the same bits each time.
template <typename Operation, typename T>
kernel void scatter_runs(device const T* updates [[buffer(0)]],
                         device T* target [[buffer(1)]],
                         device const int64_t* picks [[buffer(2)]],
                         constant int64_t& pick_count [[buffer(3)]],
                         constant int64_t* leading [[buffer(4)]],
                         constant int64_t* trailing [[buffer(5)]],
                         device const uint* order [[buffer(6)]],
                         constant int64_t* update_walk [[buffer(7)]],
                         uint group [[threadgroup_position_in_grid]],
                         uint member [[thread_index_in_threadgroup]]) {
  const Place place = place_of(position_of(group, member), pick_count, trailing);
  if (place.lead >= count_of(leading)) return;
  const int64_t offset = picks[order[place.pick]];
  if (offset == nowhere() || (place.pick > 0 && picks[order[place.pick - 1]] == offset)) return;

  target += offset_of(leading, place.lead) + offset + offset_of(trailing, place.trail);
  auto total = widen(*target);
  for (int64_t next = place.pick; next < pick_count && picks[order[next]] == offset; ++next) {
    const int64_t update =
        (place.lead * pick_count + order[next]) * count_of(trailing) + place.trail;
    total = Operation::apply(total, widen(updates[offset_of(update_walk, update)]));
  }
  *target = convert<T>(total);
}
