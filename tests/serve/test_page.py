"""The page at /, in Chromium."""

import json
import shlex
from dataclasses import replace

import pytest

import selfcond
from tests.browser import open_page
from tests.generation.test_thinking import make, scripted
from tests.models import PETS, tiny_model
from tests.serve.harness import serving, wait_submitted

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


def sent_by(page, action):
    """Return the body of the conditioned request that `action` causes."""
    with page.expect_request(lambda request: '"condition"' in (request.post_data or "")) as sent:
        action()
    return sent.value.post_data_json


def visit(page, server):
    page.goto(server.url)
    page.locator("#model:not(:empty)").wait_for()
    page.get_by_label("Tokens").fill("4")


def poll(page):
    """Do at once what the page does every few seconds."""
    page.evaluate("window.onfocus()")


def wait_ended(page):
    for pane in ("plain", "conditioned"):
        page.locator(f"#{pane} small", has_text="Ended").wait_for()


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


@pytest.mark.parametrize("size", [(1100, 800), (320, 640)])
def test_generate_stays_under_the_mouse(page, serve, size):
    def click_slowly(meanwhile):
        box = button.bounding_box()
        page.mouse.move(box["x"] + 5, box["y"] + 5)
        page.mouse.down()  # The field loses the focus, and the page reacts to its new value.
        meanwhile()
        assert button.bounding_box() == box
        return sent_by(page, page.mouse.up)

    page.set_viewport_size({"width": size[0], "height": size[1]})
    button = page.get_by_role("button", name="Generate")
    with serve(api_key="s3cret", name="a-maker-with-a-long-name/a-model-with-a-long-name") as server:
        page.goto(server.url)
        page.get_by_text("Enter this server's API key").wait_for()
        page.get_by_label("Tokens").fill("4")
        page.get_by_label("API key").fill("s3cret")
        click_slowly(page.locator("#model:not(:empty)").wait_for)
        page.locator("#plain .score:not(:empty)").wait_for()

        # At the end of the page, clearing the texts must not pull the form down.
        page.locator("#conditioned p").evaluate("p => p.firstChild.append('line\\n'.repeat(30))")
        page.set_viewport_size({"width": size[0], "height": 800 if size[0] == 320 else 600})
        page.get_by_label("Seed").fill("1")
        page.evaluate("scrollTo(0, document.querySelector('#seed').offsetTop - 20)")
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        assert page.evaluate("scrollY") > 0
        server.gate.allow(0)
        assert click_slowly(page.locator("#plain small", has_text="Writing").wait_for)["seed"] == 1


def test_shading_and_k_follow_the_concept(page, serve, tmp_path, tables, bos_tokenizer):
    def choose(concept):
        page.get_by_label("Concept").select_option(concept)
        wait_ended(page)
        return page.locator("#shade").input_value(), page.locator("#k").input_value()

    probe, bare = selfcond.find_probe(tiny_model(), bos_tokenizer, PETS), tables["pets"].top(3)
    bare.save(tmp_path / "bare.parquet")
    replace(bare, measures={"probe": probe.to_json()}).save(tmp_path / "cats.parquet")
    tables["pets"].save(tmp_path / "pets.parquet")
    with serve(tmp_path) as server:
        visit(page, server)
        generate(page)
        assert page.locator("#shade option").all_text_contents() == ["nothing", "cats", "pets"]
        for concept, k in [("cats", ""), ("pets", "7"), ("cats", "")]:
            assert choose(concept) == (concept, k)
            for pane in ("plain", "conditioned"):
                page.locator(f"#{pane} .score", has_text=f"Score for {concept}").wait_for()
        assert choose("bare") == ("", "")
        assert not page.locator(".text span, .score:not(:empty)").count()
        assert "no detector" in page.locator("#hint").inner_text()

        page.get_by_label("Shade by").select_option("pets")
        page.locator("#conditioned .score", has_text="Score for pets").wait_for()
        page.get_by_label("Shade by").select_option("")
        assert choose("pets") == ("", "7")


def test_a_field_that_stops_the_sliders_is_named_until_it_is_corrected(page, server):
    visit(page, server)
    generate(page)
    wait_ended(page)
    for step, (field, wrong, says) in enumerate(
        [
            ("#tokens", "201", "Tokens must be a whole number from 1 to 200."),
            ("#temperature", "-1", "Temperature must be a number of at least 0."),
            ("#top-k", "1.5", "Top-k must be a whole number"),
            ("#seed", "", "Seed must be a whole number"),
            ("#k", "", "k must be a whole number from 0 to"),
        ],
        start=2,
    ):
        page.locator(field).fill(wrong)
        slider = page.get_by_label("Strength")
        slider.click(position={"x": slider.bounding_box()["width"] * step / 16, "y": 15})
        poll(page)
        assert page.locator("#notice").text_content().startswith(says)
        page.locator(field).fill("3")
        assert page.locator("#notice").is_hidden()
        body = sent_by(page, page.locator(field).blur)
        assert body["condition"]["strength"] == float(slider.input_value()) != 1


def test_after_back_the_form_shows_what_it_sends(page, server):
    visit(page, server)
    page.get_by_label("Chat").uncheck()
    page.get_by_label("Concept").select_option("rain")
    page.get_by_label("Shade by").select_option("pets")
    page.locator("#k").fill("41")
    page.get_by_label("Strength").fill("0.65")
    page.get_by_label("Prompt").fill(MARKUP)
    page.goto(f"{server.url}/health")
    page.go_back()
    page.locator("#model:not(:empty)").wait_for()
    assert page.locator("#strength-shown").text_content() == "0.65"
    assert [page.locator(field).input_value() for field in ("#k", "#slider", "#shade")] == [
        "41",
        "41",
        "pets",
    ]
    body = sent_by(page, lambda: generate(page))
    assert (body["prompt"], body["condition"]) == (MARKUP, {"concept": "rain", "k": 41, "strength": 0.65})


def test_a_tuned_k_replaces_only_a_k_that_the_user_has_neither_set_nor_used(page, serve, tmp_path, tables):
    def k_after_tuning(k):
        replace(tables["pets"], tuned={"chat": k, "completion": 2}).save(tmp_path / "pets.parquet")
        poll(page)
        return page.locator("#k").input_value()

    for name, table in tables.items():
        table.save(tmp_path / f"{name}.parquet")
    with serve(tmp_path) as server:
        visit(page, server)
        assert k_after_tuning(9) == "9"
        page.locator("#k").fill("41")
        assert k_after_tuning(10) == "41"
        assert "k = 10" in page.locator("#hint").inner_text()
        page.get_by_label("Chat").uncheck()
        for concept in ("rain", "pets"):
            page.get_by_label("Concept").select_option(concept)
        assert page.locator("#k").input_value() == "41"

        visit(page, server)
        generate(page)
        wait_ended(page)
        assert k_after_tuning(11) == "10"


def test_an_error_goes_when_its_cause_has_gone(page, serve, tmp_path, tables):
    def recovers():
        page.unroute_all()
        poll(page)
        for pane in ("plain", "conditioned"):
            page.locator(f"#{pane} .score", has_text="Score for pets").wait_for()
        assert not page.locator(".failed, #notice:not(:empty)").count()

    tables["pets"].save(path := tmp_path / "pets.parquet")
    with serve(tmp_path) as server:
        visit(page, server)
        path.unlink()
        generate(page)
        page.locator("#conditioned .failed", has_text="no longer").wait_for()
        poll(page)
        tables["pets"].save(path)
        recovers()

        for seed, pattern in enumerate(["**/v1/**", "**/v1/score"], start=1):
            page.route(pattern, lambda route: route.abort())
            page.get_by_label("Seed").fill(str(seed))
            page.keyboard.press("Tab")
            for pane in ("plain", "conditioned"):
                page.locator(f"#{pane}", has_text="cannot be reached").wait_for()
            poll(page)  # The outage outlasts the first retry.
            for pane in ("plain", "conditioned"):
                page.locator(f"#{pane}", has_text="cannot be reached").wait_for()
            recovers()

        page.get_by_label("Prompt").fill("long words\n" * 500)
        generate(page)
        for _ in range(2):  # A request that fails again is not repeated a third time.
            for pane in ("plain", "conditioned"):
                page.locator(f"#{pane} .failed", has_text="context length").wait_for()
            poll(page)
        assert server.metric("requests_total", status="400") == 4
        page.get_by_label("Prompt").fill("Short")
        assert not page.locator(".failed").count()


def test_a_chat_shows_its_reasoning_apart_from_its_answer(page, tmp_path):
    def parts(pane):
        wait_ended(page)
        return page.locator(f"#{pane} p > span").all_text_contents()

    tokenizer = make(["<think>", "</think>"], template="{{ messages[-1].content }}:")
    model = scripted(tokenizer, ":<think><b>Hm</think>Yes!</s>")
    selfcond.find_experts(model, tokenizer, PETS).save(tmp_path / "pets.parquet")
    with serving(model, tokenizer, tmp_path) as server:
        visit(page, server)
        page.locator("#k").fill("0")
        page.get_by_label("Temperature").fill("0")
        body = sent_by(page, lambda: generate(page))
        assert body["messages"] == [{"role": "user", "content": "Once upon a time"}]
        assert parts("plain") == parts("conditioned") == ["", "<b>", ""]
        assert "Raise Tokens" in page.locator("#plain small").text_content()

        page.get_by_label("Tokens").fill("20")
        page.keyboard.press("Tab")
        assert parts("plain") == parts("conditioned") == ["", "<b>Hm", "Yes!"]
        assert page.locator("#plain .score:not(:empty)").text_content().startswith("Score for pets")
        assert "".join(page.locator("#plain .text span").all_text_contents()) == "Yes!"
        assert not page.locator("b").count()

        assert "messages" not in sent_by(page, page.get_by_label("Chat").uncheck)
        assert parts("plain")[:2] == ["Once upon a time", ""]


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
