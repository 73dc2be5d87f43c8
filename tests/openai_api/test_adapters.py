"""`model=` names an adapter."""

import openai
import pytest

from tests.adapters import save_adapter
from tests.openai_api.support import HI


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_oracle, tiny_folder):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(folder, tiny_oracle, base=tiny_folder)
    return folder


def results(client, **fields):
    """Who answered on each endpoint, and what."""
    chat = client.chat.completions.create(messages=HI, max_tokens=8, **fields)
    chunks = list(client.completions.create(prompt="Hi", max_tokens=8, stream=True, **fields))
    response = client.responses.create(input="Hi", max_output_tokens=8, **fields)
    embedded = client.embeddings.create(input="Hi", **fields)
    [name] = {answer.model for answer in (chat, *chunks, response, embedded)}
    text = "".join(chunk.choices[0].text for chunk in chunks)
    assert response.output_text == chat.choices[0].message.content
    return name, (response.output_text, text, embedded.data[0].embedding)


def expected(llm, **options):
    return (
        llm.sync.chat(HI, max_tokens=8, **options).text,
        llm.sync.generate("Hi", max_tokens=8, **options).text,
        llm.sync.embed("Hi", **options)[0].tolist(),
    )


def test_each_endpoint_runs_the_adapter_that_is_named(tiny_llm, folder):
    client = tiny_llm.sync.openai_client()
    tiny_llm.sync.load_lora("team/sql", folder)
    base, adapted = expected(tiny_llm), expected(tiny_llm, lora="team/sql")
    assert all(one != other for one, other in zip(base, adapted, strict=True))
    name, listed = (model.id for model in client.models.list())
    assert listed == client.models.retrieve("team/sql").id == "team/sql"
    assert results(client, model="team/sql") == ("team/sql", adapted)
    assert results(client, model=name, extra_body={"lora": "team/sql"}) == ("team/sql", adapted)
    assert results(client, model=name) == results(client, model="default") == (name, base)

    with pytest.raises(openai.NotFoundError, match="Choose from") as raised:
        results(client, model="team/sq1")
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.BadRequestError, match="different adapters"):
        results(client, model="team/sql", extra_body={"lora": False})


def test_an_llm_that_was_made_from_an_adapter(make_llm, folder):
    llm = make_llm(folder)
    client, base = llm.sync.openai_client(), expected(llm, lora=False)
    assert results(client, model="default")[1] == expected(llm) != base
    assert results(client, model="default", extra_body={"lora": False})[1] == base
