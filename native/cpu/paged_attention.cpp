#include <bit>

#include "cpu/attention_forward.h"

namespace lazulite::cpu {
namespace {

using namespace attending;

// (tokens, heads, features) as one sequence, whose steps are the tokens.
Tensor tokens_as_steps(const Tensor& x) {
  return x.view({1, x.size(1), x.size(0), x.size(2)}, {0, x.stride(1), x.stride(0), x.stride(2)});
}

// (heads, slots, features) as one sequence, whose steps are the slots.
Tensor slots_as_steps(const Tensor& pool) {
  const Tensor x = with_contiguous_features(pool);
  return x.broadcast_to({1, x.size(0), x.size(1), x.size(2)});
}

// Tokens of many sequences, each of which finds its keys through its own row of a page table.
template <typename T>
class PagedProblem : public Operands<T> {
 public:
  PagedProblem(const Call& call, const args::PagedAttention& settings)
      : Operands<T>(tokens_as_steps(call.input(0)), slots_as_steps(call.input(1)),
                    slots_as_steps(call.input(2)), settings.has_sinks ? &call.input(6) : nullptr,
                    settings.scale, settings.softcap),
        pages_(call.input(3)),
        rows_(call.input(4)),
        positions_(call.input(5)),
        page_size_(settings.page_size),
        page_shift_(std::countr_zero<uint64_t>(page_size_)),
        window_(settings.window) {
    for (int64_t token = 0; token < rows_.size(); ++token) {
      check("row", row_of(token), pages_.size(0));
      check("position", position_of(token), pages_.size(1) * page_size_);
      if (token == 0 || !continues_run(token)) run_starts_.push_back(token);
    }
    run_starts_.push_back(rows_.size());
    for (size_t run = 0; run + 1 < run_starts_.size(); ++run) {
      check_pages(run_starts_[run], run_starts_[run + 1] - 1);
    }
  }

  int64_t head_count() const { return (run_starts_.size() - 1) * this->k.size(1); }
  // All the rows that one key head has in one run.
  Block head(int64_t index) const {
    const int64_t run = index / this->k.size(1), first = run_starts_[run];
    return {0, index % this->k.size(1), first * this->group,
            (run_starts_[run + 1] - first) * this->group};
  }

  Keys seen_by(const Block& block, int64_t row) const {
    return seen_by_token(this->step_of(block, row));
  }

  template <typename Visit>
  void for_each_span(const Block& block, Keys keys, Visit visit) const {
    const int64_t row = row_of(this->step_of(block, 0));
    const auto slot_of = [&](int64_t key) {
      return page_of(row, key >> page_shift_) * page_size_ + (key & (page_size_ - 1));
    };
    for (int64_t begin = keys.begin, end; begin < keys.end; begin = end) {
      const int64_t first = slot_of(begin);
      end = (begin | (page_size_ - 1)) + 1;
      while (end < keys.end && slot_of(end) == first + (end - begin)) end += page_size_;
      visit(first, std::min(end, keys.end) - begin);
    }
  }

  void apply_mask(T*, const Block&, int64_t, Keys) const {}

 private:
  int64_t row_of(int64_t token) const { return rows_.as<int32_t>()[token * rows_.stride(0)]; }
  int64_t position_of(int64_t token) const {
    return positions_.as<int32_t>()[token * positions_.stride(0)];
  }
  int64_t page_of(int64_t row, int64_t place) const {
    return pages_.as<int32_t>()[row * pages_.stride(0) + place * pages_.stride(1)];
  }

  Keys seen_by_token(int64_t token) const {
    const int64_t end = position_of(token) + 1;
    return {window_ > 0 ? std::max<int64_t>(end - window_, 0) : 0, end};
  }

  // The tokens of a run are read together. None skips a position, so every key between the first
  // one's and the last one's is seen by some token.
  bool continues_run(int64_t token) const {
    const int64_t advance = position_of(token) - position_of(token - 1);
    return row_of(token) == row_of(token - 1) && (advance == 0 || advance == 1);
  }

  static void check(const char* role, int64_t index, int64_t count) {
    if (index < 0 || index >= count) refuse_paging(role, index, count);
  }

  void check_pages(int64_t first_token, int64_t last_token) const {
    const int64_t row = row_of(first_token), count = this->k.size(2) >> page_shift_;
    const int64_t first = seen_by_token(first_token).begin >> page_shift_;
    const int64_t last = position_of(last_token) >> page_shift_;
    for (int64_t place = first; place <= last; ++place) check("page", page_of(row, place), count);
  }

  const Tensor &pages_, &rows_, &positions_;
  const int64_t page_size_, page_shift_, window_;
  // The first token of each run, and then the number of tokens.
  std::vector<int64_t> run_starts_;
};

}  // namespace

void paged_attention(const Call& call) {
  call.output().allocate();
  if (call.output().size() == 0) return;
  const Tensor result = tokens_as_steps(call.output());
  dispatch_real(result.dtype, [&]<typename T>() {
    const PagedProblem<T> problem(call, call.arguments<args::PagedAttention>());
    Forward<T, PagedProblem<T>>(problem, result).run();
  });
}

}  // namespace lazulite::cpu
