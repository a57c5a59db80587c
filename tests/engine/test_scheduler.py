"""The scheduler and the page accounts, with no model: a slot holds the tokens that led to it."""

import random
from collections import Counter

import pytest

from lazulite.engine import Request
from lazulite.engine.budget import Budget, Footprint
from lazulite.engine.memory import Memory, shared_length
from lazulite.engine.pages import PAGE, pages_for
from lazulite.engine.scheduler import Scheduler

KINDS = {
    "full": ([0], False),
    "ring": ([20], False),
    "both": ([0, 40], False),
    "recurrent": ([], True),
    "hybrid": ([0], True),
}


class Bench:
    """Plays the runner's part, and checks that each token finds its own past."""

    def __init__(self, kind="full", max_rows=4, step_tokens=64, context=4096, max_memory=None):
        windows, self.is_recurrent = KINDS[kind]
        self.budget = budget = Budget.usual(max_rows, context)
        self.max_memory, self.guess = max_memory, None
        if max_memory:
            # A page takes one byte, and so does a recurrent state.
            footprint = Footprint(dict.fromkeys(windows, 1), int(self.is_recurrent))
            self.budget = budget = budget.within(max_memory, footprint, step_tokens)
        self.memory = Memory(
            windows,
            is_recurrent=self.is_recurrent,
            max_prefixes=budget.prefixes,
            limits=budget.pages,
        )
        self.scheduler = Scheduler(
            self.memory, budget.context, max_rows=budget.rows, step_tokens=step_tokens
        )
        self.slots = [{} for _ in windows]
        self.computed = 0
        self._marks = {}

    def add(self, prompt, max_tokens=4, **options):
        self.scheduler.waiting.append(request := Request(prompt, max_tokens=max_tokens, **options))
        return request

    def step(self):
        spans = self.scheduler.schedule(self.guess)
        marks = {span.row: self.marks(span) for span in spans}
        for index, (pool, slots) in enumerate(zip(self.memory.pools, self.slots, strict=True)):
            for source, target in pool.copies:
                slots |= {target * PAGE + i: slots.get(source * PAGE + i) for i in range(PAGE)}
            pool.copies.clear()
            for span in spans:
                places = span.row.sequence.pages[index].slots(span.start, span.end)
                assert max(places) < pool.capacity * PAGE
                slots |= zip(places, marks[span.row][span.start :], strict=True)
            for span in spans:
                first = max(span.start + 1 - pool.window, 0) if pool.window else 0
                found = [slots[at] for at in span.row.sequence.pages[index].slots(first, span.end)]
                assert found == marks[span.row][first:]
        for span in spans:
            row, owned, ending, end = span.row, (), None, span.end
            if self.is_recurrent:
                assert row.sequence.owned == tuple(row.tokens[: span.start])
                owned = (*row.sequence.owned, *span.tokens)
            for end in range(len(row.tokens), span.end + 1):
                ending = self.scheduler.extend(row, token := marks[row][end - 1] % 3)
                if ending or span.tokens[end - span.start :][:1] != [token]:
                    break
            self.scheduler.advance(span, owned, end)
            self.computed += len(span.tokens)
            if ending:
                self.scheduler.finish(row.request, ending)
        self.check_accounts()
        return spans

    def run(self):
        while self.step():
            pass
        assert not self.scheduler.rows
        assert not self.scheduler.waiting

    def check_accounts(self):
        held = [*self.memory.prefixes, *(row.sequence for row in self.scheduler.rows)]
        for index, pool in enumerate(self.memory.pools):
            tables = [sequence.pages[index] for sequence in held]
            users = Counter(page for pages in tables for page in pages.table[pages.first :])
            assert pool.free_pages == pool.capacity - len(users)
            assert all(pool.is_shared(page) == (count > 1) for page, count in users.items())
        if self.max_memory:
            states = self.is_recurrent * (len(held) + len(self.scheduler.rows))
            assert states + sum(pool.capacity for pool in self.memory.pools) <= self.max_memory

    def marks(self, span):
        """For each position up to the span's end, a hash of the tokens up to it."""
        found = self._marks.setdefault(span.row, [])
        del found[span.start :]
        for token in (span.row.tokens[: span.start] + span.tokens)[len(found) :]:
            found.append(hash((found[-1] if found else 0, token)))
        return found


def text(length, seed=0):
    return random.Random(seed).choices(range(1000), k=length)


def guesser(chance):
    def guess(rows):
        counts = {row: min(chance.randrange(5), row.limit - len(row.tokens) - 1) for row in rows}
        return {row: chance.choices(range(3), k=n) for row, n in counts.items() if not row.unread}

    return guess


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(5))
def test_a_memory_limit_is_kept_and_changes_no_reply(kind, seed):
    chance = random.Random(seed)
    tight = Bench(kind, 6, chance.choice([7, 64]), max_memory=chance.choice([4, 12, 30, 50]))
    tight.guess, context = guesser(chance), min(tight.budget.context, 300)
    free, pairs = Bench(kind, context=tight.budget.context), []
    for _ in range(10):
        prompt = text(chance.randrange(context - 3), chance.randrange(2)) + text(2, chance.random())
        max_tokens = chance.randint(1, 90)
        pairs.append([bench.add(prompt, max_tokens) for bench in (tight, free)])
    tight.run()
    free.run()
    assert all(first.tokens == second.tokens for first, second in pairs)


def test_the_youngest_row_gives_way_and_then_goes_on():
    bench = Bench(max_rows=32, max_memory=12)
    old, young = bench.add(text(20, 1), 150), bench.add(text(20, 2), 150)
    while not old.finish_reason:
        bench.step()
    assert 0 < len(young.tokens) < 150
    bench.run()
    assert (len(young.tokens), bench.scheduler.counters.preemptions) == (150, 1)


def test_with_a_limit_the_pools_grow_to_keep_prefixes():
    bench = Bench(max_rows=1, step_tokens=512, max_memory=1000)
    cached = []
    for seed in (1, 2, 1, 2):
        request = bench.add(text(1000, seed))
        bench.run()
        cached.append(request.cached_tokens)
    assert cached == [0, 0, 999, 999]


def test_a_long_conversation_keeps_an_early_snapshot_for_a_template_that_rewrites_it():
    bench, prompt = Bench("hybrid", max_rows=1, step_tokens=512), text(1500)
    for turn in range(8):
        request = bench.add(prompt, 20)
        bench.run()
        prompt = prompt + request.tokens + text(30, turn)
    rewritten = bench.add(text(1497) + text(100, 9))
    bench.run()
    assert rewritten.cached_tokens >= 1372


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_every_token_finds_its_own_past_whatever_joins_and_leaves(kind, seed):
    chance = random.Random(seed)
    bench = Bench(kind, max_rows=chance.choice([1, 3, 8]), step_tokens=chance.choice([7, 64]))
    requests = [bench.add(text(200))]
    if seed % 2:
        bench.guess = guesser(chance)
    for _ in range(200):
        if chance.random() < 0.25:
            earlier = chance.choice(requests)
            start = (earlier.prompt + earlier.tokens)[: chance.choice([250, chance.randrange(250)])]
            prompt = start + text(chance.randint(not start, 20), chance.random())
            requests.append(
                bench.add(prompt, chance.randint(1, 25), snapshot=chance.random() < 0.5)
            )
        if chance.random() < 0.05:
            bench.scheduler.finish(chance.choice(requests[-8:]), "cancelled")
        bench.step()
    bench.run()
    finished = [request for request in requests if request.finish_reason != "cancelled"]
    assert all(len(request.tokens) == request.max_tokens for request in finished)
    assert any(request.cached_tokens for request in requests)


def test_replies_go_on_while_a_long_prompt_is_read_in_pieces():
    bench = Bench(step_tokens=64)
    talker = bench.add([1], max_tokens=50)
    bench.step()
    reader = bench.add(text(200), max_tokens=1)
    sizes = [[span.end - span.start for span in bench.step()] for _ in range(5)]
    assert sizes == [[1, 63], [1, 63], [1, 63], [1, 10], [1, 1]]
    assert (len(talker.tokens), reader.finish_reason) == (6, "length")


def test_prompts_move_even_if_the_replies_fill_the_budget():
    bench = Bench(max_rows=9, step_tokens=8)
    for token in range(8):
        bench.add([token], max_tokens=50)
    reader = bench.add(text(7), max_tokens=1)
    for _ in range(4):
        bench.step()
    assert reader.finish_reason == "length"


def test_requests_start_in_order_as_rows_become_free():
    bench = Bench(max_rows=2)
    requests = [bench.add([n], max_tokens=count) for n, count in enumerate([1, 3, 1, 1, 2])]
    bench.scheduler.finish(requests[3], "cancelled")
    steps = [[requests.index(span.row.request) for span in bench.step()] for _ in range(5)]
    assert steps == [[0, 1], [1, 2], [1, 4], [4], []]
    assert (requests[3].tokens, requests[3].finish_reason) == ([], "cancelled")


def test_a_reply_ends_at_a_stop_token_or_with_the_context():
    bench = Bench(context=12)
    stopped, full = bench.add([1], None, end_tokens=range(3)), bench.add(text(9), None)
    bench.run()
    assert (stopped.finish_reason, len(stopped.tokens)) == ("stop", 1)
    assert (full.finish_reason, len(full.tokens)) == ("length", 3)
    bench.scheduler.finish(full, "cancelled")
    assert full.finish_reason == "length"


@pytest.mark.parametrize("kind", KINDS)
def test_a_start_that_prompts_share_is_read_once(kind):
    bench = Bench(kind, max_rows=8)
    requests = [bench.add(text(300) + text(5, seed), 1, snapshot=False) for seed in range(1, 7)]
    bench.run()
    assert [request.cached_tokens for request in requests] == [0, *[300] * 5]
    assert bench.computed == 300 + 6 * 5


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_is_reused_with_or_without_its_last_reply(kind):
    bench, prompt = Bench(kind, max_rows=1), text(100)
    first = bench.add(prompt, 200)
    bench.run()
    continued, edited = bench.add(prompt + first.tokens + [7]), bench.add([*prompt, 7, 7])
    bench.run()
    assert continued.cached_tokens == 299
    assert edited.cached_tokens >= 99


def test_a_recurrent_model_learns_where_prompts_part():
    bench, cached = Bench("hybrid", max_rows=1), []
    for seed in (1, 2, 3):
        request = bench.add(text(100) + text(40, seed))
        bench.run()
        cached.append(request.cached_tokens)
    assert cached == [0, 0, 100]


def test_rows_take_the_sum_of_their_own_needs():
    bench = Bench(max_rows=32, step_tokens=512)
    lengths = [2000, *[10] * 31]
    for seed, length in enumerate(lengths):
        bench.add(text(length, seed), max_tokens=20)
    bench.run()
    needed = sum(pages_for(length + 20) for length in lengths)
    assert needed <= bench.memory.pools[0].capacity <= 1.25 * needed + 16


def test_a_pool_does_not_grow_to_keep_a_prefix():
    bench, capacities = Bench(max_rows=1, step_tokens=512), set()
    for seed in range(4):
        bench.add(text(1000, seed))
        bench.run()
        capacities.add(bench.memory.pools[0].capacity)
    assert capacities == {63}


def test_room_for_a_reply_follows_the_length_of_its_prompt():
    capacities = []
    for length, max_tokens in [(8, 2000), (640, 2000), (3200, 2000), (640, 320)]:
        bench = Bench(max_rows=1)
        bench.add(text(length), max_tokens=max_tokens)
        bench.scheduler.schedule()
        capacities.append(bench.memory.pools[0].capacity * PAGE)
    assert capacities == [512, 800, 3712, 960]


def test_a_ring_stops_growing():
    capacities = []
    for length in (300, 1500):
        bench = Bench("ring", max_rows=1)
        bench.add(text(length), max_tokens=300)
        bench.run()
        capacities.append(bench.memory.pools[0].capacity)
    assert capacities == [16, 16]


def test_shared_length_is_that_of_the_common_start():
    chance = random.Random(0)
    for _ in range(300):
        first, second = (chance.choices([0, 0, 0, 0, 1], k=chance.randrange(9)) for _ in "ab")
        expected = max(
            n for n in range(min(len(first), len(second)) + 1) if first[:n] == second[:n]
        )
        assert shared_length(first, second) == expected
