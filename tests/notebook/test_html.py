import dataclasses
import math
from html.parser import HTMLParser

from hypothesis import example, given, settings
from hypothesis import strategies as st

from inproc_llm import Choice, Logprob, Reply, Stats, Timing, ToolCall, Usage
from inproc_llm.notebook.html import panel


class Page(HTMLParser):
    """What a browser would make of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def outline(self):
        return [(tag, sorted(attributes)) for tag, attributes in self.tags]


def reply_of(*choices, **fields):
    return Reply(list(choices), Usage(3, 2), [1, 2, 3], Timing(0.1, 0.5), "model", **fields)


def with_text_everywhere(text):
    entry = Logprob(1, text, -1.0, [Logprob(2, text, -0.5)])
    call = ToolCall(text, text, {text: [text]})
    choice = Choice(text, [1], "length", reasoning=text, tool_calls=[call], logprobs=[entry])
    return reply_of(choice, prompt_logprobs=[None, entry])._repr_html_() + panel(text, {text: text})


@settings(max_examples=50)
@given(st.text("<>&\"'/=!-; a", min_size=1))
@example('"><script>alert(1)</script><img src=x onerror=alert(1)>&amp;')
def test_text_never_becomes_markup(text):
    page = Page(with_text_everywhere(text))
    assert page.outline == Page(with_text_everywhere("plain")).outline
    assert page.text.count(text) >= 9


def test_reasoning_is_folded_calls_are_laid_out_and_a_cut_is_flagged():
    call = ToolCall("id", "dim", {"room": "café", "level": 3})
    choice = Choice("Answer", [1], "tool_calls", reasoning="Thought", tool_calls=[call])
    page = Page(reply_of(choice)._repr_html_())
    assert ("details", {}) in page.tags
    assert page.text.startswith('ReasoningThoughtAnswerTool calldimroom: "café"level: 3')
    assert "Cut off" not in page.text
    assert "Cut off" in reply_of(dataclasses.replace(choice, finish_reason="length"))._repr_html_()


def test_less_likely_tokens_are_shaded_more():
    values = [0.0, -0.5, -3.0, -math.inf, math.nan]
    entries = [Logprob(1, token, value) for token, value in zip("abcde", values, strict=True)]
    page = Page(reply_of(Choice("abcde", [1] * 5, "stop", logprobs=entries))._repr_html_())
    styles = [attributes["style"] for _, attributes in page.tags if "title" in attributes]
    shades = [float(style.rpartition(",")[2].rstrip(")")) for style in styles]
    assert 0 == shades[0] < shades[1] < shades[2] < shades[3] == shades[4]
    assert page.text.count("abcde") == 1


def test_a_huge_reply_has_a_short_repr_and_bounded_html():
    choice = Choice("a" * 5000, [1] * 5000, "length", logprobs=[Logprob(1, "a", -1.0)] * 5000)
    assert len(repr(reply_of(*[choice] * 100))) < 160
    page = Page(reply_of(choice)._repr_html_())
    assert len(page.tags) < 2100 and "a" * 5000 in page.text
    many = reply_of(*[Choice("a", [1], "stop")] * 100)
    assert "84 more" in many._repr_html_()
    assert repr(many) == "Reply('a', finish_reason='stop', tokens=1, n=100)"


def test_stats_leave_out_totals_that_are_zero():
    stats = Stats(0, 0, 0, 4096, "cpu", steps=1234)
    assert repr(stats) == (
        "Stats(running=0, waiting=0, kv_tokens_used=0, kv_tokens_capacity=4096, backend='cpu', "
        "steps=1234)"
    )
    assert Page(stats._repr_html_()).text.endswith("backendcpusteps1,234")


def test_an_llm_shows_its_state_and_never_its_token(make_llm, tiny_folder):
    llm = make_llm(token="hf_secret", device="cpu")
    assert repr(llm) == f"<LLM {str(tiny_folder)!r} on cpu, ready>"
    assert "512 tokens" in llm._repr_html_() and "hf_secret" not in llm._repr_html_()
    llm.close()
    assert "stateclosed" in Page(llm._repr_html_()).text
