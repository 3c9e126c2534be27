"""The atlas in Chromium: small screens, search, addresses, figures and contrast."""

from copy import deepcopy
from itertools import cycle

import numpy as np
import pytest

from selfcond import Concept
from selfcond.report.atlas import _rounded, build_atlas
from selfcond.report.page import Detail, write_page
from tests.browser import open_page
from tests.models import tiny_model
from tests.report.test_report import noise

NAMES = ["woman", "man", "search", "overlap", "top", "café au lait", "zed%1:04:00::", "a%20b", "a b", "view"]
ALPHABETICAL = ["apple", "Éclair", "eel", "Łódź", "lot", "resume", "Résumé", "Straße", "Zebra"]
# This returns each word of the given elements that lies on more than one line.
BROKEN_WORDS = """elements => elements.flatMap(element => {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), broken = [];
  for (let node; node = walker.nextNode();) for (const word of node.data.matchAll(/\\w+/g)) {
    const range = new Range();
    range.setStart(node, word.index);
    range.setEnd(node, word.index + word[0].length);
    if (new Set([...range.getClientRects()].map(box => box.top)).size > 1) broken.push(word[0]);
  }
  return broken;
})"""
# This returns each label's number of lines, and the gap to a sentence that lies beside it.
GAPS = """rows => rows.map(row => {
  const range = new Range();
  range.selectNodeContents(row.firstChild);
  const label = range.getBoundingClientRect(), sentence = row.lastChild.getBoundingClientRect();
  const gap = sentence.top >= label.bottom ? Infinity : sentence.left - label.right;
  return [range.getClientRects().length, gap];
})"""
CONTRASTS = """cells => {
  const context = new OffscreenCanvas(1, 1).getContext("2d");
  const light = colour => {
    context.fillStyle = colour;
    context.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map(v => v / 255)
      .map(v => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  return cells.flatMap(cell => [0, 25, 50, 62, 75, 100].map(level => {
    cell.style.setProperty("--level", `${level}%`);
    const style = getComputedStyle(cell), ratio = light(style.color) / light(style.backgroundColor);
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.fixture(scope="module")
def atlas(tokenizer):
    concepts = [
        Concept(n, noise(12, i, "Z" * (n == "woman")), noise(24, 50 + i)) for i, n in enumerate(NAMES)
    ]
    return build_atlas(tiny_model(), tokenizer, concepts, Detail(units=1))


@pytest.fixture(scope="module")
def long_names(atlas):
    """A copy of the atlas with more concepts, names with accents, and long site names and responses."""
    other = deepcopy(atlas)
    names = [*ALPHABETICAL[::-1], "internationalism", *(f"zz{i}" for i in range(50))]
    other["concepts"] = [concept | {"name": name} for name, concept in zip(names, cycle(other["concepts"]))]
    for site in other["sites"]:
        site["kind"] = site["kind"].replace("c_", "query_key_")
        site["name"] = f"model.language_model.layers.{site['block']}.self_attention.{site['kind']}"
    for concept in other["concepts"]:
        for example in concept["units"][0]["examples"]:
            example["response"] = -0.000123
    return other


@pytest.fixture(scope="module")
def visit(atlas, tmp_path_factory):
    folder = tmp_path_factory.mktemp("atlas")
    with open_page() as page:

        def go(fragment="", width=1100, height=800, data=atlas):
            page.goto("about:blank")
            write_page(data, path := folder / "atlas.html")
            page.set_viewport_size({"width": width, "height": height})
            page.goto(path.as_uri() + fragment)
            return page

        yield go


@pytest.mark.parametrize("size", [(667, 375), (640, 360), (375, 553), (320, 256)])
def test_the_list_and_the_view_have_room(visit, size):
    page = visit("#man", *size)
    assert page.locator("#list").bounding_box()["height"] > 80
    assert page.locator("#view").bounding_box()["height"] >= 240
    assert page.evaluate("document.documentElement.scrollWidth") <= size[0]


def test_enter_opens_the_best_match_and_back_returns(visit):
    page = visit()
    for keys in (["woman", "Enter"], ["man", "Enter"], ["a", "ArrowDown", "ArrowDown", "ArrowDown"]):
        page.keyboard.press("/")
        page.keyboard.type(keys[0])
        for key in keys[1:]:
            page.keyboard.press(key)
    for title in ("man", "woman", "10 concepts in GPT2LMHeadModel"):
        page.go_back()
        page.get_by_role("heading", name=title, exact=True).wait_for()


def test_an_address_opens_its_concept_however_it_is_escaped(visit):
    spelled = {"caf%c3%a9+au+lait": NAMES[5], "cafe%CC%81%2520au%2520lait": NAMES[5], "%6Dan": "man"}
    spelled |= {"zed%1:04:00::": NAMES[6], "zed%251:04:00::": NAMES[6], "a%2520b": "a%20b", "a%20b": "a b"}
    for fragment, name in (spelled | {"search": "search", "overlap": "overlap", "/top": "top"}).items():
        page = visit(f"#{fragment}")
        assert page.locator("h1").inner_text() == name
        assert page.evaluate("[document.activeElement.id === 'search', view.scrollTop]") == [False, 0]
    for name in NAMES:
        page.locator("#list").get_by_title(name, exact=True).click()
        page.get_by_role("heading", name=name, exact=True).wait_for()
        assert page.evaluate("[document.activeElement.id === 'search', view.scrollTop]") == [False, 0]
    assert "no concept named “<b>%”" in visit("#<b>%").get_by_role("alert").inner_text()


def test_sorting_and_search_ignore_case_and_accents(visit, long_names):
    page = visit(data=long_names)
    names = page.locator("#list bdi")
    page.get_by_label("Sort by").select_option("name")
    assert [name for name in names.all_text_contents() if name in ALPHABETICAL] == ALPHABETICAL
    for query, found in {
        "ECLAIR": ["Éclair"],
        "e\u0301cl": ["Éclair"],
        "lodz": ["Łódź"],
        "STRASSE": ["Straße"],
        "zèbra": ["Zebra"],
        "Resume": ["resume", "Résumé"],
        "résumé": ["Résumé", "resume"],
    }.items():
        page.get_by_label("Search concepts").fill(query)
        assert names.all_text_contents() == found


def test_back_and_forward_restore_the_sort_the_search_and_the_scroll_positions(visit, long_names):
    def place():
        return page.evaluate("[sort.value, search.value, list.textContent, list.scrollTop, view.scrollTop]")

    def arrives(name):
        page.get_by_role("heading", name=name, exact=True).wait_for()
        return place()

    page = visit("#zz1", height=500, data=long_names)
    page.get_by_label("Sort by").select_option("name")
    page.get_by_label("Search concepts").fill("zz")
    link = page.locator("#overlap a").last
    link.scroll_into_view_if_needed()
    page.evaluate("list.scrollTop = 700")
    first, other = place(), link.text_content()
    assert first[-1] > 0
    link.click()
    assert arrives(other)[-1] == 0
    page.get_by_label("Search concepts").fill("")
    page.get_by_label("Sort by").select_option("AP")
    page.evaluate("list.scrollTop = 900, view.scrollTop = 250")
    second = place()

    page.go_back()
    assert arrives("zz1") == first
    page.go_forward()
    assert arrives(other) == second
    page.goto("about:blank")
    page.go_back()
    assert arrives(other) == second
    page.go_back()
    assert arrives("zz1") == first


@pytest.mark.parametrize("width", [320, 1200])
def test_names_break_between_words_and_labels_keep_clear_of_sentences(visit, long_names, width):
    page = visit("#Zebra", width, data=long_names)
    assert page.locator("#view code, #view a").evaluate_all(BROKEN_WORDS) == []
    gaps = page.locator(".unit li").evaluate_all(GAPS)
    assert gaps and all(lines == 1 and gap >= 8 for lines, gap in gaps)
    assert page.evaluate("view.scrollWidth <= view.clientWidth")


def test_figures_are_rounded_once():
    values = [0.93451, 0.93449, 0.9349999999, *np.random.default_rng(0).random(5000)]
    for digits in (4, 7):
        for form in (".2f", ".3f", ".3g"):
            assert [format(v, form) for v in _rounded(values, digits)] == [format(v, form) for v in values]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_shade_leaves_its_figure_legible(visit, scheme):
    page = visit("#man")
    page.emulate_media(color_scheme=scheme)
    assert min(page.locator(".heat td.lit").evaluate_all(CONTRASTS)) >= 4.5
