"""The published SmolVLM against transformers' own processor and `generate`."""

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.chat.seeing import image, text, user

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def sign(words, size):
    drawn = Image.new("RGB", size, "yellow")
    centre = size[0] / 2, size[1] / 2
    ImageDraw.Draw(drawn).text(centre, words, fill="black", anchor="mm", font_size=size[0] // 6)
    return drawn


def inputs_of(processor, messages, **settings):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    return processor.apply_chat_template(
        messages, return_tensors="pt", processor_kwargs=settings, **options
    )


@pytest.fixture(scope="module")
def processor():
    return AutoProcessor.from_pretrained(MODEL)


def test_prompts_with_tiles_have_the_ids_of_transformers(processor, make_llm):
    llm = make_llm(MODEL)
    wide, tall = sign("A", (200, 120)), sign("B", (301, 1000))
    first = user(text("Compare "), image(wide), text("\nwith"), image(tall), text(" briefly."))
    system = {"role": "system", "content": [text("Be brief.")]}
    answer = {"role": "assistant", "content": [text("Two signs.")]}
    for messages in ([user(text("Hi"))], [system, first, answer, user(image(wide))]):
        assert llm.tokenize_chat(messages) == inputs_of(processor, messages).input_ids[0].tolist()


def test_the_greedy_tokens_are_those_of_transformers(processor, make_llm):
    settings = {"do_image_splitting": False}
    messages = [
        user(image(sign("GATE 42", (400, 200))), text("Describe this picture in one sentence."))
    ]
    llm = make_llm(MODEL, dtype="float32", mm_processor_kwargs=settings)
    reply = llm.sync.chat(messages, max_tokens=32, logprobs=0)
    llm.close()

    inputs = inputs_of(processor, messages, **settings)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    made = model.generate(
        **inputs,
        max_new_tokens=32,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert reply.prompt_token_ids == inputs.input_ids[0].tolist()
    assert reply.prompt_token_ids + reply.token_ids == made.sequences[0].tolist()
    expected = torch.cat(made.logits).log_softmax(-1).max(-1).values.tolist()
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected, abs=2e-3)
    assert "yellow" in reply.text
