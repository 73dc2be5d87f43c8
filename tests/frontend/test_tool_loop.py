"""Python functions as tools, and the loop that runs them."""

import asyncio
import contextvars
import dataclasses
import datetime
import enum
import functools
import json
import sys
import threading
import types
import weakref
from typing import Annotated, Literal

import numpy
import pandas
import pydantic
import pytest
from PIL import Image

from inproc_llm.chat import functions
from inproc_llm.chat.functions import Function
from inproc_llm.chat.tools import read_tools
from inproc_llm.errors import InvalidRequestError, ToolLoopError
from inproc_llm.frontend.blocking import run_blocking
from inproc_llm.frontend.tool_loop import run_tools
from inproc_llm.results import Choice, Reply, Timing, ToolCall, Usage
from inproc_llm.utils.throttle import Throttle
from tests.chat.support import Chat, small_tokenizer
from tests.tiny import byte_tokenizer, random_model


def google(city: str, days: int = 1):
    """Get the forecast.

    It may be wrong.

    Args:
        city (str): The city,
            in English.
        days: How far: at most 9.

    Returns:
        city: Not a parameter.
    """


def numpy_style(city: str, days: int = 1):
    """Get the forecast.

    It may be wrong.

    Parameters
    ----------
    city : str
        The city,
        in English.
    days
        How far: at most 9.
    """


def sphinx(city: "str", days: int = 1):
    """Get the forecast.

    It may be wrong.

    :param str city: The city,
        in English.
    :param days: How far: at most 9.
    :returns: Words.
    """


@pytest.mark.parametrize("target", [google, numpy_style, sphinx])
def test_the_schema_comes_from_the_signature_and_docstring(target):
    function = Function(target)
    assert function.description == "Get the forecast.\n\nIt may be wrong."
    assert function.schema == {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "The city, in English."},
            "days": {"type": "integer", "default": 1, "description": "How far: at most 9."},
        },
        "required": ["city"],
    }


class Unit(enum.Enum):
    KILO = "kg"


@dataclasses.dataclass
class Parcel:
    title: str
    unit: Unit


def test_arguments_arrive_as_the_annotated_types():
    def send(
        parcel: Parcel,
        /,
        json: datetime.date,
        _id: Annotated[int, pydantic.Field(ge=1, description="Positive.")],
        *rest,
        speed: Literal["slow"] = "slow",
        **more,
    ):
        return parcel, json, _id, speed, more

    function = Function(send)
    assert list(function.schema["properties"]) == ["parcel", "json", "_id", "speed"]
    assert function.schema["properties"]["parcel"]["properties"]["title"] == {"type": "string"}
    arguments = {"parcel": {"title": "a", "unit": "kg"}, "json": "2020-01-02", "_id": 1, "x": 2}
    expected = (Parcel("a", Unit.KILO), datetime.date(2020, 1, 2), 1, "slow", {"x": 2})
    assert function.bind(arguments)() == expected
    with pytest.raises(ValueError, match="_id: Input should be greater"):
        function.bind({**arguments, "_id": 0})


def test_what_partial_binds_is_not_the_models_to_set():
    def read(path: str, root: str, **more):
        return root, path

    function = Function(functools.partial(read, root="safe"))
    assert (function.name, list(function.schema["properties"])) == ("read", ["path"])
    assert function.bind({"path": "a"})() == ("safe", "a")
    with pytest.raises(ValueError, match="root"):
        function.bind({"path": "a", "root": "other"})


def test_a_pydantic_class_is_a_tool_with_its_own_descriptions():
    class Order(pydantic.BaseModel):
        count: int = pydantic.Field(ge=1, description="How many.")

    tool = Function(Order)
    count = {"type": "integer", "minimum": 1, "description": "How many."}
    assert (tool.description, tool.schema["properties"]) == ("", {"count": count})
    assert tool.bind({"count": 2})() == Order(count=2)


def test_a_parameter_with_no_json_form_is_refused():
    def join(thread: threading.Thread): ...

    with pytest.raises(InvalidRequestError, match="Cannot make a tool of 'join'"):
        Function(join)


class Model:
    """Makes the given rounds of calls, and then answers."""

    def __init__(self, *rounds):
        self.rounds, self.requests = list(rounds), []

    async def chat(self, messages, **options):
        self.requests.append(options)
        wanted = self.rounds.pop(0) if self.rounds else []
        calls = [ToolCall(f"id{place}", *call) for place, call in enumerate(wanted)]
        choice = Choice("" if calls else "Done.", [], "stop", tool_calls=calls)
        return Reply([choice], Usage(), [], Timing(0, 0), "m", messages=[*messages, choice.message])

    def run(self, tools, **options):
        return asyncio.run(run_tools(self.chat, [], tools, **options))


def results(reply):
    return [message["content"] for message in reply.messages if message["role"] == "tool"]


def add(a: int, b: int):
    return {"sum": a + b}


def test_calls_run_side_by_side_and_their_results_keep_their_order():
    meeting = threading.Barrier(3, timeout=30)

    def wait(name: str):
        meeting.wait()
        return name

    async def wait_async():
        await asyncio.to_thread(meeting.wait)
        return datetime.date(2020, 1, 2)

    model = Model([("wait", {"name": "a"}), ("wait_async", {}), ("wait", {"name": "é"})])
    reply = model.run([wait, wait_async], tool_choice="required", seed=1)
    assert (reply.text, results(reply)) == ("Done.", ["a", '"2020-01-02"', "é"])
    assert [m["tool_call_id"] for m in reply.messages[1:4]] == ["id0", "id1", "id2"]
    assert [(r.get("tool_choice"), r["seed"]) for r in model.requests] == [
        ("required", 1),
        (None, 1),
    ]


def test_blocked_functions_leave_the_loops_own_threads_free():
    count = 40  # More than a loop's executor ever has.
    meeting = threading.Barrier(count + 1, timeout=60)
    caller = contextvars.ContextVar("caller")
    caller.set("seen")

    def wait():
        meeting.wait()
        return caller.get()

    async def wait_async():
        await asyncio.to_thread(meeting.wait)

    reply = Model([("wait", {})] * count + [("wait_async", {})]).run([wait, wait_async])
    assert results(reply) == ["seen"] * count + ["null"]


def test_a_file_that_a_tool_shows_is_read_before_the_next_call_writes_it(tmp_path):
    def shoot(word: str):
        if word:
            (tmp_path / "shot.png").write_text(word)
        return [{"type": "image", "path": tmp_path / ("shot.png" if word else "gone.png")}]

    model = Model(*([("shoot", {"word": word})] for word in ("one", "two", "")))
    *shots, missing = results(model.run([shoot], sees_images=True))
    assert shots == [[{"type": "image", "image": file}] for file in (b"one", b"two")]
    assert "gone.png' cannot be read" in missing


@pytest.mark.parametrize(
    "hit", [{"name": "ubuntu"}, {"url": "cat.png"}, {"path": "cat.png"}, {"image": 3}, {}]
)
def test_data_of_the_type_image_stays_data(hit):
    def search():
        return [{"type": "image", **hit}]

    [result] = results(Model([("search", {})]).run([search], sees_images=True))
    assert json.loads(result) == search()


def test_a_model_that_takes_only_text_gets_an_images_description(make_llm):
    plot = Image.new("RGB", (3, 2))

    def draw():
        return plot

    llm = make_llm(random_model(max_position_embeddings=1024), tokenizer=byte_tokenizer())
    reply = llm.sync.run_tools("Go.", [draw], tool_choice=draw, max_tokens=80)
    assert results(reply) == [json.dumps(str(plot))]


def test_faults_go_back_to_the_model():
    def divide(a: int):
        return 1 / a

    def first():
        return next(iter(()))

    wrong = [("add", {"a": 1}), ("add", {"a": 1, "b": 2, "c": 3}), ("print", {})]
    model = Model([*wrong, ("divide", {"a": 0}), ("first", {})], [("add", {"a": 1, "b": "2"})])
    assert results(model.run([add, divide, first])) == [
        "Error: invalid arguments for add. b: Field required",
        "Error: invalid arguments for add. c: Extra inputs are not permitted",
        "Error: there is no function 'print'. Choose from: add, divide, first.",
        "Error: ZeroDivisionError: division by zero",
        "Error: RuntimeError: the function raised StopIteration",
        '{"sum":3}',
    ]


def test_past_max_rounds_the_conversation_is_kept():
    once = [("add", {"a": 1, "b": 2})]
    assert Model(once, once).run([add], max_rounds=2).text == "Done."
    with pytest.raises(ToolLoopError, match="max_rounds=2") as caught:
        Model(once, once, once).run([add], max_rounds=2)
    roles = [message["role"] for message in caught.value.messages]
    assert roles == ["assistant", "tool", "assistant", "tool", "assistant"]


def test_cancelling_the_loop_cancels_its_calls():
    async def main():
        started, ended = asyncio.Event(), asyncio.Event()

        async def hang():
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                ended.set()

        task = asyncio.create_task(run_tools(Model([("hang", {})]).chat, [], [hang]))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled() and ended.is_set()

    assert asyncio.run(main())


@pytest.mark.parametrize(
    ("tools", "options", "message"),
    [
        ([{"name": "add"}], {}, "a Python function to run"),
        ([add], {"n": 2}, "n must be 1"),
        ([add], {"max_rounds": 0}, "at least 1"),
        ([add], {"calls_per_second": 0}, "calls_per_second must be above 0"),
    ],
)
def test_bad_loops(tools, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        Model().run(tools, **options)


@pytest.fixture
def clock(monkeypatch):
    """The throttling library's clock, which moves only when it sleeps."""
    from asyncio_throttle import throttler

    clock = types.SimpleNamespace(now=0.0)

    async def sleep(seconds):
        clock.now += seconds
        await asyncio.sleep(0)

    monkeypatch.setattr(throttler, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(throttler, "asyncio", types.SimpleNamespace(sleep=sleep))
    return clock


@pytest.mark.parametrize(
    ("rate", "starts"),
    [(0.5, [0, 2, 4, 6, 8]), (2, [0, 0, 1, 1, 2]), (2.5, [0, 0, 0.8, 0.8, 1.6])],
)
def test_the_throttle_keeps_fractional_rates_and_the_order(clock, rate, starts):
    async def main():
        throttle = Throttle(rate)

        async def start():
            await throttle.wait()
            return clock.now

        return await asyncio.gather(*(start() for _ in starts))

    assert asyncio.run(main()) == pytest.approx(starts, abs=0.05)


def test_the_rate_holds_across_rounds(clock):
    async def now():
        return round(clock.now)

    reply = Model([("now", {})] * 2, [("now", {})]).run([now], calls_per_second=0.5)
    assert results(reply) == ["0", "2", "4"]


STOCK = pandas.DataFrame({"item": ["bolts", "nuts"], "count": [1742, 3], "kg": [0.1 + 0.2, None]})
ROWS = [{"item": "bolts", "count": 1742, "kg": 0.1 + 0.2}, {"item": "nuts", "count": 3, "kg": None}]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (pandas.Series({"bolts": 1742, "nuts": 3}), {"bolts": 1742, "nuts": 3}),
        (pandas.Series([1, 2], index=["a", "a"]), [["a", 1], ["a", 2]]),
        (pandas.Series(pandas.to_datetime(["2020-01-02", None])), ["2020-01-02T00:00:00", None]),
        (pandas.DataFrame({"n": range(100)}), [{"n": n} for n in range(100)]),
        (STOCK, ROWS),
        ([{"day": pandas.NaT, "n": pandas.NA}], [{"day": None, "n": None}]),
        (numpy.array(["2020-01-02"], "datetime64[ns]"), ["2020-01-02T00:00:00"]),
        ({"bolts": b"\xff"}.items(), [["bolts", "\\xff"]]),
        ({"stock": STOCK.set_index("item")}, {"stock": ROWS}),
        (STOCK.set_index(["item", "count"]), ROWS),
    ],
)
def test_a_table_keeps_its_labels_and_all_its_rows(table, expected):
    def look():
        return table

    assert list(map(json.loads, results(Model([("look", {})]).run([look])))) == [expected]


def test_a_tool_that_exits_ends_a_blocking_call_with_its_status():
    def leave():
        sys.exit(3)

    async def leave_async():
        sys.exit(3)

    for tool in (leave, leave_async):
        model = Model([(tool.__name__, {}), ("add", {"a": 1, "b": 2})])
        with pytest.raises(SystemExit, match="3"):
            run_blocking(run_tools(model.chat, [], [tool, add]))


def test_a_function_whose_annotations_are_text_is_declared_once():
    def count(most: "list[Annotated[int, pydantic.Field(gt=0)]]"):
        """Count."""

    declarations = functions.Declarations()
    assert declarations.of(count) is declarations.of(count)
    count.__annotations__["most"] = "list[Annotated[int, pydantic.Field(gt=7)]]"
    assert "7" in json.dumps(declarations.of(count).tool)


def test_allowed_tools_hold_for_every_round_but_force_only_the_first():
    model, choices = Model([("add", {"a": 1, "b": 2})]), []
    listed = [{"type": "function", "function": {"name": "add"}}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": listed}}

    async def chat(messages, **options):
        offer = read_tools(options, functions.Declarations())
        choices.append((list(offer.callable), offer.forced))
        return await model.chat(messages, **options)

    asyncio.run(run_tools(chat, [], [add, google], tool_choice=choice))
    assert choices == [(["add"], True), (["add"], False)]


def test_a_function_is_declared_once_until_it_is_edited_or_dropped(monkeypatch):
    def count(item: str):
        """Count."""

    built, chat = [], Chat(small_tokenizer("qwen3"))
    monkeypatch.setattr(functions, "Function", lambda target: built.append(1) or Function(target))
    assert (
        len({chat.rendered(tools=[count], tool_choice=count) for _ in range(3)}) == len(built) == 1
    )
    count.__doc__ = "Tally."
    assert "Tally." in chat.rendered(tools=[count])
    alive = weakref.ref(count)
    del count
    assert alive() is None
