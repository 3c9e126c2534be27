import itertools
import json
import re

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

import selfcond
from selfcond import Concept, SelfcondError, SelfcondWarning
from selfcond.concepts.formats import to_json
from selfcond.experts.finding import Corpus
from selfcond.experts.ranking import Labelled
from selfcond.report.analysis import chance, hold_out, seeded_order
from selfcond.report.atlas import WINDOW, build_atlas
from selfcond.report.page import Detail, write_page
from selfcond.responses.recorder import Recorder
from tests.browser import open_page
from tests.models import PETS, snapshot, tiny_model, tiny_tokenizer

MARKUP = "</script><img src=x onerror=x()><!-- $data"


def noise(count, seed, mark=""):
    random = np.random.default_rng(seed)
    return ["".join(random.choice(list("abcdef "), 8)) + mark + "g" for _ in range(count)]


CONCEPTS = [
    Concept("zed%1:04:00::", noise(30, 0, "Zé"), noise(60, 1, "aaa"), "sense"),
    Concept("zed too", noise(10, 0, "Zé") + noise(20, 2, "Zé"), noise(60, 1, "aaa")),
    Concept("luck", noise(30, 3), noise(60, 4)),
    Concept("<b onclick=x()>", [MARKUP], ["No."], MARKUP, MARKUP),
]


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def atlas(model, tokenizer):
    return build_atlas(model, tokenizer, CONCEPTS, Detail(top=20))


def outputs(model, tokenizer, text):
    """Every site's outputs [tokens, width] for one text alone, by plain hooks."""
    found = {}
    hooks = [
        site.module.register_forward_hook(lambda m, a, z, name=site.name: found.update({name: z[0].numpy()}))
        for site in Recorder(model).sites
    ]
    with torch.no_grad():
        model(**tokenizer(text, return_tensors="pt"))
    for hook in hooks:
        hook.remove()
    return found


def test_units_sites_and_overlap_agree_with_each_concepts_own_table(atlas, model, tokenizer):
    names = [site["name"] for site in atlas["sites"]]
    assert atlas["sites"][-1] == {"name": "transformer.h.1.mlp.c_proj", "block": 1, "kind": "mlp.c_proj"}
    tables = [selfcond.find_experts(model, tokenizer, concept).table.to_pylist() for concept in CONCEPTS]
    tops = [[(row["layer"], row["unit"]) for row in table[:20]] for table in tables]
    for i, (entry, table) in enumerate(zip(atlas["concepts"], tables, strict=True)):
        assert [(names[unit["site"]], unit["unit"]) for unit in entry["units"]] == tops[i][:5]
        best = [max(row["ap"] for row in table if row["layer"] == name) for name in names]
        assert entry["site_ap"] == pytest.approx(best, abs=1e-4)
        assert entry["site_experts"] == [sum(layer == name for layer, _ in tops[i]) for name in names]
        shared = {j: len(set(tops[i]) & set(top)) for j, top in enumerate(tops) if j != i}
        assert {o["concept"]: o["units"] for o in entry["overlap"]} == {j: n for j, n in shared.items() if n}
    assert atlas["concepts"][0]["overlap"][0]["positives"] == 10


def test_held_out_units_are_chosen_without_the_held_out_sentences(atlas, model, tokenizer):
    concept, held_out = CONCEPTS[2], atlas["concepts"][2]["held_out"]
    corpus = Corpus.of(model, tokenizer, [concept])  # alone, since the split must not depend on the others
    held = hold_out(corpus.labelled[0], seeded_order(corpus.sentences, 0), 0.3)
    texts, labels = np.array(concept.sentences), np.array(concept.labels)
    assert (held_out["positives"], held_out["negatives"]) == (9, 18)
    training = Concept("training", texts[~held & labels].tolist(), texts[~held & ~labels].tolist())
    rows = selfcond.find_experts(model, tokenizer, training, top=10).table.to_pylist()
    units = [(atlas["sites"][site]["name"], unit) for site, unit in held_out["units"]]
    assert units == [(row["layer"], row["unit"]) for row in rows]
    assert held_out["train_ap"] == pytest.approx([row["ap"] for row in rows], abs=1e-4)
    found = [outputs(model, tokenizer, text) for text in texts[held].tolist()]
    expected = [average_precision_score(labels[held], [z[s][:, u].max() for z in found]) for s, u in units]
    assert held_out["ap"] == pytest.approx(expected, abs=1e-4)


def test_chance_experts_show(atlas):
    real, _, lucky, tiny = (concept["held_out"] for concept in atlas["concepts"])
    assert real["ap"][0] > 0.9 > real["bound"]
    assert lucky["train_ap"][0] > chance(21, 63)[1]  # the best of many units looks like an expert
    assert lucky["ap"][0] < lucky["bound"]
    assert tiny is None


def test_a_repeated_sentence_stays_on_one_side():
    concept = Labelled(np.tile(np.arange(10), 3), np.tile(np.arange(10) < 4, 3))
    splits = [hold_out(concept, np.random.default_rng(seed).permutation(10), 0.5) for seed in range(5)]
    assert all(held.sum() == 15 and (held.reshape(3, 10) == held[:10]).all() for held in splits)
    assert len({held.tobytes() for held in splits}) > 1


def test_chance_is_that_of_every_order():
    every = [np.mean(np.arange(1, 4) / ranks) for ranks in itertools.combinations(range(1, 31), 3)]
    mean, bound = chance(3, 30)
    assert mean == pytest.approx(np.mean(every))
    assert np.mean(np.array(every) <= bound) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize(("family", "template"), [("gpt2", "$A"), ("llama", "<s> $A </s>")])
def test_examples_and_distributions_match_plain_hooks(family, template):
    model, tokenizer = tiny_model(family), tiny_tokenizer(template)
    before = snapshot(model)
    atlas = build_atlas(model, tokenizer, [PETS], Detail(units=12))
    assert snapshot(model) == before
    own = slice(1, -1) if family == "llama" else slice(None)
    found = {text: outputs(model, tokenizer, text) for text in PETS.sentences}
    for unit in atlas["concepts"][0]["units"]:
        values = {
            text: z[atlas["sites"][unit["site"]]["name"]][own, unit["unit"]] for text, z in found.items()
        }
        ranked = sorted(values, key=lambda text: -values[text].max())
        expected = dict.fromkeys([*ranked[:3], next(text for text in ranked if text in PETS.negatives)])
        for example, text in zip(unit["examples"], expected, strict=True):
            shown = "".join(example["tokens"])
            assert values[shown].max() == pytest.approx(values[text].max(), abs=1e-4)  # texts may tie
            assert example["positive"] == (shown in PETS.positives)
            assert example["values"] == pytest.approx(values[shown], rel=1e-3, abs=1e-4)
        responses = np.array([z.max() for z in values.values()])
        edges = np.histogram_bin_edges(responses, len(unit["on"]))
        assert unit["on"] == np.histogram(responses[:6], edges)[0].tolist()
        assert unit["off"] == np.histogram(responses[6:], edges)[0].tolist()


def test_tokens_spell_whole_characters_around_the_peak(model, tokenizer):
    concept = Concept("long", ["é😀 " * 20 + "abcdefghij" * 20], ["né 😀"])
    with pytest.warns(SelfcondWarning, match="cut"):
        atlas = build_atlas(model, tokenizer, [concept], truncate=True)
    for unit in atlas["concepts"][0]["units"]:
        long, short = unit["examples"]
        assert short["tokens"] == ["n", "é", " ", "😀"] and short["cut"] == [False, False]
        assert len(long["tokens"]) == WINDOW and "".join(long["tokens"]) in concept.positives[0]
        assert any(long["cut"]) and max(long["values"]) == pytest.approx(long["response"], rel=2e-3)


def test_with_a_full_store_only_the_shown_sentences_run(atlas, model, tokenizer, tmp_path, monkeypatch):
    list(selfcond.find_all_experts(model, tokenizer, CONCEPTS, store=tmp_path))
    monkeypatch.delattr(Recorder, "batches")
    assert build_atlas(model, tokenizer, CONCEPTS, Detail(top=20), store=tmp_path) == atlas


def test_units_that_are_not_finite_are_left_out(tokenizer, tmp_path):
    model = tiny_model()
    model.transformer.h[1].mlp.c_proj.bias.data[:] = torch.inf
    with pytest.warns(SelfcondWarning, match="NaN or inf"):
        atlas = build_atlas(model, tokenizer, [PETS])
    write_page(atlas, tmp_path / "atlas.html")
    assert atlas["concepts"][0]["site_ap"][-1] == 0 and "32 units" in atlas["concepts"][0]["notes"][-1]
    with pytest.raises(SelfcondError, match="every unit"):
        build_atlas(model, tokenizer, [PETS], sites="*.1.mlp.c_proj")


def test_command_reports_a_bad_concept_and_goes_on(cli, tiny_folder, tmp_path):
    folder, out = tmp_path / "set", tmp_path / "atlas.html"
    folder.mkdir()
    (folder / "pets.json").write_text(to_json(PETS))
    (folder / "long.json").write_text(to_json(Concept("long", ["a" * 300], ["b"])))
    (folder / "cut.json").write_text("{")
    status, _, err = cli("report", folder, "--model", tiny_folder, "--out", out, "--sentences", 0, "-q")
    assert status == 1 and "2 of 3 concepts failed" in err
    text = out.read_text(encoding="utf-8")
    (concept,) = json.loads(re.search('application/json">(.*?)</script>', text)[1])["concepts"]
    assert concept["name"] == "pets" and not any(unit["examples"] for unit in concept["units"])
    assert str(tiny_folder.parent) not in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["football", "--out", "table.parquet"], "end --out in .html"),
        (["football", "--held-out", "30"], "from 0.05 to 0.95"),
        (["football", "--units", "1000"], "from 1 to 50"),
        (["nothing.json"], "no such file"),
    ],
)
def test_mistakes_are_found_before_the_model_is_loaded(cli, tmp_path, arguments, cause):
    status, _, err = cli("report", "--model", tmp_path / "none", "--out", tmp_path / "a.html", *arguments)
    assert status == 1 and cause in err and err.count("\n") == 1


@pytest.fixture(scope="module")
def browser():
    with open_page(1300, 900) as page:
        yield page


@pytest.fixture
def page(browser, atlas, tmp_path):
    write_page(atlas, tmp_path / "atlas.html")
    messages = []  # a breach of the content security policy shows up here
    browser.on("console", lambda message: messages.append(message.text))
    browser.goto((tmp_path / "atlas.html").as_uri())
    yield browser
    assert not messages


def test_overview_leads_to_a_concept_and_back(page, atlas):
    assert page.locator("#list > *").count() == 4 and page.locator(".unit").count() == 0
    assert page.locator("dd").last.inner_text() == "1 of 3"
    page.locator("#overlap a", has_text="zed%").first.click()
    page.locator(".unit").first.wait_for()
    concept = atlas["concepts"][0]
    assert page.locator("h1").inner_text() == concept["name"]
    cells = [float(text) for text in page.locator(".heat tbody td").all_inner_texts()]
    assert cells == pytest.approx(np.reshape(concept["site_ap"], (2, 4)).T.ravel(), abs=0.0051)
    widths = [cell.bounding_box()["width"] for cell in page.locator(".heat tbody td").all()]
    assert max(widths) - min(widths) < 2
    examples = ["".join(example["tokens"]) for unit in concept["units"] for example in unit["examples"]]
    assert page.locator(".sentence").all_text_contents() == examples
    page.go_back()
    page.locator(".plot").wait_for()


def test_keyboard_alone(page):
    page.keyboard.press("/")
    page.keyboard.type("ZED")
    assert page.locator("#count").inner_text() == "2 of 4"
    names = page.locator("#list bdi").all_inner_texts()
    for key, name in [("ArrowDown", names[0]), ("ArrowDown", names[1]), ("ArrowDown", names[1])]:
        page.keyboard.press(key)
        assert (
            page.locator("h1").inner_text() == page.locator("[aria-selected=true] bdi").inner_text() == name
        )
    page.keyboard.press("/")
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type("luck\n")
    assert "no better than chance" in page.locator(".note").first.inner_text()
    assert page.evaluate("document.activeElement.id") == "view"
    page.reload()
    assert page.locator("h1").inner_text() == "luck"


def test_users_text_stays_text(page):
    page.locator("#list > *", has_text="onclick").click()
    page.locator(".unit").first.wait_for()
    assert page.locator("h1").inner_text() == CONCEPTS[3].name
    assert MARKUP in page.locator("main > p").first.inner_text()
    assert page.locator(".sentence").first.text_content() == MARKUP
    assert page.locator("img, b").count() == 0
    assert "default-src 'none'" in page.locator("meta[http-equiv]").get_attribute("content")
