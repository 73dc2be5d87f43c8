import asyncio

from hypothesis import given
from hypothesis import strategies as st

from inproc_llm.rpc.disagg import wire
from inproc_llm.rpc.disagg.budget import Budget


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 15)), max_size=40))
def test_a_budget_grants_in_order_within_its_limit_and_never_idles(moves):
    async def run():
        budget, shares = Budget(10), []
        for asks, number in moves:
            if asks:
                shares.append(budget.ask(number))
            elif shares:
                share = shares.pop(number % len(shares))
                share.release()
                share.release()
            granted = [share for share in shares if share.granted.done()]
            assert granted == shares[: len(granted)]
            assert budget.used == sum(share.size for share in granted)
            assert budget.used <= 10 or len(granted) == 1
            if len(granted) < len(shares):
                assert granted and budget.used + shares[len(granted)].size > 10

    asyncio.run(run())


class _Stream:
    def __init__(self, messages):
        self._messages = iter(messages)

    async def read(self):
        return next(self._messages, None)


@given(entries=st.lists(st.binary(min_size=1, max_size=20), max_size=6))
def test_entries_travel_in_bounded_pieces(monkeypatch, entries):
    monkeypatch.setattr(wire, "PIECE_BYTES", 7)
    pieces = list(wire.pieces(map(memoryview, entries)))
    assert all(0 < len(piece) <= 7 for piece in pieces)
    assert asyncio.run(wire.receive_entries(_Stream(pieces), map(len, entries))) == entries
