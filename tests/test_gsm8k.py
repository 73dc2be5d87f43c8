"""The GSM8K command: its files, its marking, its resuming, and its three ways to the model."""

import json
import statistics
from pathlib import Path
from types import SimpleNamespace

import pandas
import pytest

from benchmarks import gsm8k
from benchmarks.gsm8k_problems import Problem, conversation, final_number, read_problems
from tests.tiny import SMOL

PROBLEMS = [
    Problem(
        f'A café sells {n} cakes, "large" ones, at $2; what does it take?',
        f"{n} * 2 = {2 * n}\n#### {2 * n}",
    )
    for n in range(3, 12)
]
ROWS = [problem._asdict() for problem in PROBLEMS]


def json_lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def spreadsheet(path):
    table = pandas.DataFrame(ROWS).rename(columns={"question": "Question", "answer": " ANSWER"})
    text = table.to_csv(sep=";", lineterminator="\n") + ";;\n\n"
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")


SAVED = {
    "plain.jsonl": lambda path: path.write_text(json_lines(ROWS), "utf-8"),
    "windows.JSONL": lambda path: path.write_text(json_lines(ROWS, "\r\n\r\n"), "utf-8-sig"),
    "lines.json": lambda path: pandas.DataFrame(ROWS).to_json(path, orient="records", lines=True),
    "list.json": lambda path: path.write_text(json.dumps(ROWS, indent=2)),
    "hub.parquet": lambda path: pandas.DataFrame(ROWS).to_parquet(path),
    "pandas.csv": lambda path: pandas.DataFrame(ROWS).to_csv(path),
    "tabs.tsv": lambda path: pandas.DataFrame(ROWS).to_csv(path, sep="\t", index=False),
    "spreadsheet.csv": spreadsheet,
}


@pytest.fixture
def files(tmp_path):
    for name, rows in (("test", ROWS[:4]), ("train", ROWS[4:])):
        (tmp_path / name).write_text(json_lines(rows), "utf-8")
    return [str(tmp_path / "test"), str(tmp_path / "train")]


def stored(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_users_save_it_gives_the_same_problems(tmp_path, name):
    SAVED[name](tmp_path / name)
    assert read_problems(tmp_path / name) == PROBLEMS


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", "\n", "no problems"),
        ("a.csv", "", "first line names its columns"),
        ("a.csv", 'A title\nquestion,answer\n"a b","c d"\n', "first line names its columns"),
        ("a.jsonl", json_lines(ROWS[:1]) + '{"question": "Wh', "line 2 is not a whole JSON"),
        ("a.jsonl", "\n" + json_lines([{"prompt": "?"}]), r"row 2 .* 'question'.*\['prompt'\]"),
        ("a.jsonl", json_lines([{"question": "?", "answer": "18"}]), "row 1 has no final number"),
        ("a.json", "[3]", "row 1 is not an object"),
        ("a.parquet", "text", "Cannot read .*a.parquet"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text, "utf-8")
    with pytest.raises(ValueError, match=cause):
        read_problems(tmp_path / name)


def test_the_examples_are_turns_and_the_answer_is_not_shown():
    assert conversation([Problem("One?", "#### 1")], Problem("Two?", "#### 2")) == [
        {"role": "user", "content": "Question: One?\nAnswer:"},
        {"role": "assistant", "content": " #### 1"},
        {"role": "user", "content": "Question: Two?\nAnswer:"},
    ]


def test_the_table_counts_right_answers_and_differences():
    assert list(map(final_number, ["#### -1,250\n#### 3", "It is 3"])) == ["-1250", None]
    texts = {
        "here": ["#### 6", "#### 8", "#### 10", "12"],
        "there": ["So\n#### 6", "#### 9", "#### 10", "12"],
    }
    error = statistics.stdev([1, 1, 1, 0]) / 2
    assert gsm8k.table(PROBLEMS[:4], texts).splitlines()[2:] == [
        f"| here | 3 of 4 | 75.0% ± {error:.1%} | 1 |  |  |",
        "| there | 2 of 4 | 50.0% ± 28.9% | 1 | 1 | 2 |",
    ]


def test_a_run_resumes_only_the_same_requests(tiny_folder, files, tmp_path):
    path = tmp_path / "answers.jsonl"
    command = [*files, f"--model={tiny_folder}", "--modes=in-process", f"--answers={path}"]
    command += ["--shots=1", "--max-tokens=6"]
    gsm8k.main([*command, "--limit=3"])
    before = stored(path)
    path.write_bytes(path.read_bytes()[:-9])
    gsm8k.main(command)
    after = stored(path)
    assert after[:2] == before[:2] and before[2] in after
    assert sorted(row["problem"] for row in after) == [1, 2, 3, 4]
    gsm8k.main([*command, "--max-tokens=7"])
    assert len(stored(path)) == 8


def test_no_other_file_is_taken_for_the_answers_and_no_example_is_asked(files, capsys):
    before = Path(files[0]).read_bytes()
    with pytest.raises(SystemExit):
        gsm8k.main([*files, "--answers", files[0]])
    assert "not a file of this command's answers" in capsys.readouterr().err
    assert Path(files[0]).read_bytes() == before
    with pytest.raises(SystemExit):
        gsm8k.main([files[0], files[0]])
    assert "has 0 problems that are not among those to answer" in capsys.readouterr().err


def test_an_answer_after_a_failed_transfer_does_not_count_as_the_pairs():
    decode = SimpleNamespace(stats=lambda: {"transfer_fallbacks": 1})
    with pytest.raises(RuntimeError, match="A KV transfer failed"):
        gsm8k._transferred(str, decode, [])


@pytest.mark.slow
def test_the_router_and_a_pair_give_the_answers_of_the_process(files, tmp_path, capsys):
    path = tmp_path / "answers.jsonl"
    gsm8k.main([*files, f"--model={SMOL}", f"--answers={path}", "--max-tokens=32"])
    texts = {mode: {} for mode in gsm8k.MODES}
    for row in stored(path):
        texts[row["mode"]][row["problem"]] = row["text"]
    assert texts["in-process"] == texts["router"] == texts["pair"]
    assert len(set(texts["pair"].values())) == 4
    assert any(map(final_number, texts["pair"].values()))
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines if line.endswith("| 0 | 0 |")] == ["router", "pair"]
