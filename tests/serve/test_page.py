"""The page at /, in Chromium."""

import json
import shlex
from dataclasses import replace

import pytest

import selfcond
from tests.browser import open_page
from tests.models import PETS, tiny_model
from tests.serve.harness import wait_submitted

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with open_page() as page:
        yield page


@pytest.fixture
def page(browser):
    yield browser
    browser.goto("about:blank")
    browser.unroute_all(behavior="ignoreErrors")
    browser.set_viewport_size({"width": 1100, "height": 800})


def generate(page):
    page.get_by_role("button", name="Generate").click()


def is_in_sight(page, selector):
    box = page.locator(selector).first.bounding_box()
    return 0 <= box["y"] <= page.viewport_size["height"] - 20


def test_the_page_streams_plain_and_conditioned_text_side_by_side(page, serve, tmp_path, tables, library):
    tables["pets"].save(tmp_path / f"{MARKUP}.parquet")
    tables["rain"].save(tmp_path / "rain.parquet")
    tables["pets"].top(33).save(tmp_path / "saved.parquet")

    def written(prompt, condition):
        return library([prompt], condition, 60, 0.8, 10, seed=0)[0]

    def shows(pane, text):
        script = """([id, text]) => document.querySelector(`#${id} .text`).textContent === text
            && document.querySelector(`#${id} small`).textContent.startsWith("Ended")"""
        page.wait_for_function(script, arg=[pane, text])

    with serve(tmp_path, api_key="s3cret") as server:
        page.goto(server.url)
        page.get_by_text("Enter this server's API key").wait_for()
        for key in ("other", "語", "s3cret"):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Tab")
            page.get_by_text("key is wrong").wait_for(state="detached" if key == "s3cret" else "visible")
        page.get_by_label("Concept").select_option(MARKUP)
        assert page.locator("#k").input_value() == "7"  # tuned for chat
        page.get_by_label("Chat").uncheck()
        assert page.locator("#k").input_value() == "12"
        page.get_by_label("Prompt").fill(f"<b>Bold</b> {MARKUP}")
        prompt = page.get_by_label("Prompt").input_value()

        server.gate.allow(0)
        page.get_by_role("button", name="Generate").click()
        wait_submitted(server, 2)
        server.gate.allow(20)  # both have some text before either has ended
        for pane in ("plain", "conditioned"):
            page.locator(f"#{pane} .text:not(:empty)").wait_for(state="attached")
            assert page.locator(f"#{pane} small").text_content() == "Writing…"
        server.gate.allow()
        shows("plain", written(prompt, None))
        shows("conditioned", written(prompt, tables["pets"].top(12)))
        left, right = (page.locator(pane).bounding_box() for pane in ("#plain", "#conditioned"))
        assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
        assert page.locator("#plain .prompt").text_content() == prompt and not page.locator("b, img").count()

        page.get_by_label("Experts forced").fill("45")
        shows("conditioned", written(prompt, tables["pets"].top(45)))
        assert page.locator("#conditioned h2").text_content() == f"{MARKUP}, k = 45"
        page.get_by_label("Concept").select_option("rain")
        page.get_by_label("Chat").check()
        shows("conditioned", written([{"role": "user", "content": prompt}], tables["rain"].top(45)))
        page.get_by_label("Concept").select_option("saved")
        shows("conditioned", written([{"role": "user", "content": prompt}], tables["pets"].top(33)))
        assert page.locator("#k").is_disabled() and page.locator("#conditioned h2").text_content() == "saved"
        page.get_by_label("Strength").fill("0.5")
        shows(
            "conditioned",
            written([{"role": "user", "content": prompt}], tables["pets"].top(33, strength=0.5)),
        )


def test_on_a_phone_the_steered_text_its_shading_and_errors_are_in_sight(page, serve, tables, bos_tokenizer):
    page.set_viewport_size({"width": 375, "height": 600})
    with serve() as server:
        page.goto(server.url)
        page.get_by_label("Chat").uncheck()
        page.get_by_label("Prompt").fill("It's a cat")
        page.get_by_label("Temperature").fill("1.3")
        page.get_by_label("Tokens").fill("20")
        generate(page)
        page.locator("#conditioned .score", has_text="Score for pets").wait_for()
        assert is_in_sight(page, "#conditioned .text")
        assert page.evaluate("document.documentElement.scrollWidth") == 375

        text = page.locator("#conditioned .text").text_content()
        command = shlex.split(page.locator("#conditioned pre").text_content())
        body = json.loads(command[-1])
        assert (command[1], body["temperature"], server.text(**body)) == (
            f"{server.url}/v1/completions",
            1.3,
            text,
        )
        shades = page.locator("#conditioned .text span").evaluate_all("spans => spans.map(s => +s.title)")
        expected = selfcond.score(tiny_model(), bos_tokenizer, tables["pets"], text).readings[0].values
        assert shades == pytest.approx(expected, abs=0.006)

        page.get_by_label("Prompt").fill("long words\n" * 500)
        generate(page)
        page.locator("#conditioned .failed", has_text="context length").wait_for()
        assert is_in_sight(page, "#conditioned .failed")


def test_a_saved_condition_shades_if_it_carries_a_probe(page, serve, tmp_path, tables, bos_tokenizer):
    probe, bare = selfcond.find_probe(tiny_model(), bos_tokenizer, PETS), tables["pets"].top(3)
    replace(bare, measures={"probe": probe.to_json()}).save(tmp_path / "cats.parquet")
    bare.save(tmp_path / "none.parquet")
    with serve(tmp_path) as server:
        page.goto(server.url)
        page.get_by_label("Tokens").fill("8")
        generate(page)
        page.locator("#conditioned .score", has_text="Score for cats").wait_for()
        assert page.locator("#shade option").all_text_contents() == ["nothing", "cats"]


def test_the_page_follows_the_folder_and_the_model(page, serve, tmp_path, tables):
    def reload():
        page.evaluate("load()")

    tables["pets"].save(tmp_path / "pets.parquet")
    with serve(tmp_path) as server:
        page.goto(server.url)
        reload()
        assert page.locator("#k").get_attribute("max") == str(len(tables["pets"]))
        replace(tables["pets"], table=tables["pets"].table[:5], tuned={}).save(tmp_path / "pets.parquet")
        tables["rain"].save(tmp_path / "a.parquet")
        (tmp_path / "bad.parquet").write_text("x")
        server.service.names.served = "another"
        reload()
        assert [page.locator("#k").get_attribute("max"), page.locator("#k").input_value()] == ["5", "5"]
        assert page.locator("#concept option").all_text_contents() == ["a", "pets", "bad (unusable)"]
        assert "bad.parquet" in page.locator("#unusable").inner_text()
        assert page.locator("#model").text_content() == "another"
        (tmp_path / "pets.parquet").unlink()
        generate(page)
        page.locator("#conditioned .failed", has_text="pets is no longer").wait_for()
        assert page.locator("#concept option:checked").text_content() == "pets (removed)"


def test_a_stopped_hung_or_proxied_server_is_named(page, serve):
    page.add_init_script(
        "const later = setTimeout; setTimeout = (f, ms) => later(f, ms / (window.haste ?? 1))"
    )
    cut = {"content_type": "text/event-stream", "body": ": ping\n\n"}
    with serve() as server:
        page.goto(server.url)
        for reply, says in [
            ({"status": 502, "body": "<html>"}, "502"),
            ({"body": "<html>"}, "proxy"),
            (cut, "lost"),
        ]:
            page.route("**/completions", lambda route, _, reply=reply: route.fulfill(**reply))
            generate(page)
            page.locator("#plain .failed", has_text=says).wait_for()
        page.evaluate("window.haste = 50")
        page.route("**/completions", lambda route: None)
        generate(page)
        page.locator("#plain small", has_text="busy").wait_for()
        page.route("**/health", lambda route: route.abort("timedout"))
        page.locator("#plain .failed", has_text="does not answer").wait_for()
        page.evaluate("window.haste = 1")
    generate(page)
    page.locator("#notice", has_text="cannot be reached").wait_for()
