"""The page at /, in Chromium."""

from tests.browser import open_page
from tests.serve.harness import wait_submitted

MARKUP = "<img src=x onerror=alert(1)>"


def test_the_page_streams_plain_and_conditioned_text_side_by_side(serve, tmp_path, tables, library):
    tables["pets"].save(tmp_path / f"{MARKUP}.parquet")
    tables["rain"].save(tmp_path / "rain.parquet")
    tables["pets"].top(33).save(tmp_path / "saved.parquet")

    def written(prompt, condition):
        return library([prompt], condition, 60, 0.8, 10, seed=0)[0]

    def shows(pane, text):
        script = """([id, text]) => document.querySelector(`#${id} .text`).textContent === text
            && document.querySelector(`#${id} small`).textContent.startsWith("Ended")"""
        page.wait_for_function(script, arg=[pane, text])

    with serve(tmp_path, api_key="s3cret") as server, open_page() as page:
        page.goto(server.url)
        page.get_by_label("API key").fill("s3cret")
        page.keyboard.press("Tab")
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

        page.get_by_label("Prompt").fill("long " * 100)
        page.get_by_role("button", name="Generate").click()
        page.locator("#plain .failed", has_text="context length").wait_for()
