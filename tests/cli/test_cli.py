import json
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import selfcond
from selfcond.cli import main
from selfcond.experts.files import update_experts
from selfcond.io.printing import printable
from tests.models import PETS, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")


@pytest.fixture
def pets(tmp_path):
    rows = [{"text": text, "label": label} for text, label in zip(PETS.sentences, PETS.labels, strict=True)]
    (path := tmp_path / "pets.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("name", ["pets.parquet", "pets.csv"])
def test_experts_then_generate_equals_the_library(name, cli, pets, tiny_folder, tmp_path):
    status, out, err = cli("experts", pets, "--model", tiny_folder, "--out", tmp_path / name)
    title, table, legend, saved = out.split("\n\n")
    header, *best = table.splitlines()
    assert (status, len(best)) == (0, 10) and "pets" in title and str(tmp_path / name) in saved
    assert all(column in legend for column in header.split())
    assert "responses" in err
    (tmp_path / "prompts.txt").write_bytes("A cat\r\n\r\nThe café\r\n".encode("utf-16"))
    status, out, _ = cli(
        "generate", "--model", tiny_folder, "--experts", tmp_path / name, "-k", "0,9", 40, "-n", 2,
        "--prompts", tmp_path / "prompts.txt", "--top-k", 10, "--seed", 5, "--out", tmp_path / "texts.jsonl",
    )  # fmt: skip
    rows = read_rows(tmp_path / "texts.jsonl")
    assert status == 0
    assert [list(row) for row in rows] == [["prompt", "text", "concept", "k", "seed"]] * 12
    assert [(row["k"], row["seed"]) for row in rows] == list(
        zip([0] * 4 + [9] * 4 + [40] * 4, range(5, 17), strict=True)
    )
    model, tokenizer = selfcond.load_model(str(tiny_folder))
    experts = selfcond.find_experts(model, tokenizer, PETS)
    for row in rows:
        alone = selfcond.generate(
            model, tokenizer, row["prompt"], experts.top(row["k"]), top_k=10, seed=row["seed"]
        )
        assert [row["text"]] == alone


def test_piped_texts_show_their_condition_and_where_the_prompt_ends(cli, tiny_folder, tmp_path):
    experts = selfcond.find_experts(*selfcond.load_model(str(tiny_folder)), PETS)
    experts.save(table := tmp_path / "experts" / "pets.parquet")
    experts.top(7).save(condition := tmp_path / "conditions" / "pets.parquet")
    common = ["generate", "--model", tiny_folder, "--prompt", "A\ncat", "--out", tmp_path / "t.jsonl"]
    out = cli(*common, "--experts", table, "-k", 0, 9)[1]
    plain, forced = (printable(row["text"]) for row in read_rows(tmp_path / "t.jsonl"))
    assert out == (
        f"== plain model ==\nPrompt: A\ncat\nContinuation (seed 0): {plain}\n\n"
        f"== pets, k = 9 units forced ==\nPrompt: A\ncat\nContinuation (seed 1): {forced}\n"
    )
    out = cli(*common, "--condition", condition, "--strength", 0.5, "--side-by-side", "--chat")[1]
    title, _, *lines = out.splitlines()
    assert title == "pets, from a saved condition, strength 0.5"
    assert lines[:2] == ["Prompt: A", "cat"] and lines[2].startswith("Reply (seed 0):")


def test_concepts_run_in_turn_or_combined(cli, pets, tiny_folder, tmp_path):
    (dogs := tmp_path / "dogs.csv").write_text("text,label\nA dog barks.,1\nRain fell.,0\n")
    common = ["generate", "--model", tiny_folder, "--concept", pets, "--concept", dogs, "--prompt", "Hi"]
    common += ["--out", tmp_path / "t.jsonl", "--chat"]
    assert "dogs, k = 5" in cli(*common, "-k", 5, "--side-by-side")[1].splitlines()[0]
    assert [row["concept"] for row in read_rows(tmp_path / "t.jsonl")] == ["pets", "dogs"]
    assert cli(*common, "--combine", "--kind", "aura")[0] == 0
    assert [row["concept"] for row in read_rows(tmp_path / "t.jsonl")] == ["pets+dogs"]


def test_store_lists_and_removes(cli, pets, tiny_folder, tmp_path):
    for options in (["--pool", "max"], ["--pool", "mean"], ["--pool", "last", "--no-store"]):
        cli("experts", pets, "--model", tiny_folder, "--out", tmp_path / "t.parquet", *options)
    table, about = cli("store")[1].split("\n\n")
    _, first, second = table.splitlines()
    assert str(tiny_folder) in first and "may grow to 20 GB" in about
    assert cli("store", "remove")[0] == cli("store", "remove", "nope")[0] == 1
    assert cli("store", "remove", first.split()[0])[0] == 0
    assert cli("store", "list")[1].splitlines()[1].split() == second.split()
    (mine := tmp_path / "cache" / "responses" / "notes.txt").write_text("mine")
    cli("store", "remove", "--all")
    assert cli("store")[1].endswith("is empty.\n") and mine.exists()


MISTAKES = {
    "experts {pets} --model {tmp}/none --out {tmp}/t.csv": "cannot load model",
    "experts {pets} --model {tmp} --out {tmp}/t.csv": "no config.json",
    "experts {pets} --model {model} --out {tmp}/t.xlsx": ".parquet or .csv",
    "experts {pets} --model {model} --out {pets}/t.csv": "cannot write",
    "experts {pets} woman --model {model} --out {tmp}/t.csv": "give a folder",
    "experts {pets} --model {model} --out {tmp}/t.csv --sites mlp": "no site matches",
    "experts {pets} --model {model} --out {tmp}/t.csv --device cuda:9": "not available",
    "experts {pets} --model {model} --out {tmp}/t.csv --top 0": "whole number",
    "experts nothing --model {model} --out {tmp}/t.csv": "nothing",
    "generate --model {model} --concept {pets} -k 577 --prompt A": "576 units",
    "generate --model {model} --concept {pets} -k 5 --prompt A --max-new-tokens 256": "context length",
    "generate --model {model} --concept {pets} -k 5 --prompt A --temperature nan": "temperature",
    "generate --model {model} --concept {pets} -k 5 --prompt A --out {pets}": "would be overwritten",
    "generate --model {model} --concept {pets} --prompt A": "tune",
    "generate --model {model} --experts {tmp}/none.parquet -k 5 --prompt A": "No such file",
}


@pytest.mark.parametrize("command", MISTAKES)
def test_a_mistake_gets_one_line_before_any_work(command, cli, pets, tiny_folder, tmp_path):
    status, out, err = cli(*command.format(pets=pets, model=tiny_folder, tmp=tmp_path).split())
    (line,) = [line for line in err.splitlines() if not line.startswith("selfcond: warning")]
    assert status != 0 and not out
    assert line.startswith("selfcond: error: ") and MISTAKES[command] in line
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [pets]


def test_pickles_remote_code_and_missing_weights_are_refused(tokenizer, tmp_path):
    model = tiny_model()
    tokenizer.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(selfcond.SelfcondError, match="pickled"):
        selfcond.load_model(str(tmp_path))
    model.save_pretrained(tmp_path)
    tiny_model(num_hidden_layers=3).config.save_pretrained(tmp_path)
    with pytest.raises(selfcond.SelfcondError, match="lacks 12 of its weights"):
        selfcond.load_model(str(tmp_path))
    (tmp_path / "own.py").write_text("raise SystemExit('this code ran')")
    remote = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    (tmp_path / "config.json").write_text(json.dumps(remote))
    with pytest.raises(selfcond.SelfcondError, match="--trust-remote-code"):
        selfcond.load_model(str(tmp_path))


def test_version_names_the_installed_release(capsys):
    with pytest.raises(SystemExit) as ended:
        main(["--version"])
    assert (ended.value.code, capsys.readouterr().out) == (0, f"selfcond {version('selfcond')}\n")


def test_torch_and_ray_are_imported_only_where_needed(pets, tiny_folder, tmp_path):
    experts = ["experts", str(pets), "--model", str(tiny_folder), "--out", str(tmp_path / "t.csv")]
    code = (
        "import sys; from selfcond.cli import main; assert 'pyarrow' not in sys.modules; "
        "main(['store']); assert 'torch' not in sys.modules; "
        f"assert main({experts}) == 0; assert 'ray' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", ["pets.parquet", "pets.csv"])
def test_finding_experts_again_keeps_a_tuned_k_that_still_holds(name, cli, pets, tiny_folder, tmp_path):
    command, path = ["experts", pets, "--model", tiny_folder, "--out", tmp_path / name], tmp_path / name
    cli(*command)
    replace(selfcond.load_experts(path), tuned={"completion": 5, "chat": 50}).save(path)
    before = path.stat().st_ino
    assert cli(*command)[0] == 0 and path.stat().st_ino == before
    with pytest.warns(selfcond.SelfcondWarning, match="50 for chat"):
        whole = selfcond.load_experts(path)
        update_experts(replace(whole, table=whole.table.slice(0, 20), tuned={}), path)
    assert selfcond.load_experts(path).tuned == {"completion": 5}
    assert cli(*command, "--pool", "mean")[0] == 0
    assert selfcond.load_experts(path).tuned == {}


def test_tables_never_replace_or_join_the_concepts(cli, pets, tiny_folder, tmp_path):
    (folder := tmp_path / "set").mkdir()
    files = [pets.rename(folder / pets.name), folder / "pets.parquet"]
    pq.write_table(pa.table({"text": ["A cat.", "Rain."], "label": [1, 0]}), files[1])
    before = files[1].read_bytes()
    for given, cause in (([folder], "mistaken for concepts"), (files, "would be overwritten")):
        status, _, error = cli("experts", *given, "--model", tiny_folder, "--out", folder)
        assert status == 1 and cause in error
        assert files[1].read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--concept", "football", "--out", "table.parquet"], "end its name in .jsonl"),
        (["--concept", "football", "--kind", "aura"], "aura takes no k"),
        (["--experts", "table.parquet", "--sites", "*.mlp.*"], "--sites applies only when"),
    ],
)
def test_options_that_would_be_lost_or_do_harm_are_refused_at_once(arguments, cause, cli):
    status, _, error = cli("generate", "--model", "/absent", "-k", 5, "--prompt", "Hi", *arguments)
    assert status and cause in error


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma"])
def test_a_folder_without_a_tokenizer_is_named(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    with pytest.raises(selfcond.SelfcondError, match="no tokenizer"):
        selfcond.load_model(str(tmp_path))
