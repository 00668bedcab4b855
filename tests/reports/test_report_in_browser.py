"""The HTML report in Chromium."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from compared_runs import get_question_number, make_synthetic_result, run_quiz, write_quiz
from published_fixtures import ScriptedModel, write_hvcu_data

import eyechart
from eyechart import Score

DISABLED_FEATURES = ("gpu", "quic", "background-networking", "component-update", "sync")
MARKUP = '</script><!--<script>window.hit = 1</script><img src="beacon.png" onerror="window.hit = 1"> &amp; {{ 7*7 }}'


@pytest.fixture(scope="module")
def browser():
    driver = pytest.importorskip("playwright.sync_api")
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with driver.sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in DISABLED_FEATURES)]
        yield playwright.chromium.launch(executable_path=executable, args=flags)


@pytest.fixture
def report_opener(browser):
    """A function that opens the report on its runs. The page must make no request and log no error."""
    page = browser.new_page(offline=True)
    requested_urls, errors, report_urls = [], [], []
    page.on("request", lambda request: request.url.startswith("data:") or requested_urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))

    def open_report(*runs):
        report_urls.append(eyechart.report(runs).path.absolute().as_uri())
        page.goto(report_urls[-1])
        return page

    yield open_report
    page.close()
    assert {url.partition("#")[0] for url in requested_urls} == set(report_urls)
    assert errors == []


def get_card_numbers(page):
    return {int(text[1:]) for text in page.locator("#cards .id").all_text_contents()}


def test_filters_combine_and_a_card_opens(tmp_path, report_opener):
    page = report_opener(run_quiz(write_quiz(tmp_path), "run", range(30), failed_numbers=[39]))
    assert len(get_card_numbers(page)) == 12
    page.click("#more")
    assert get_card_numbers(page) == set(range(40))
    assert page.locator("#more").is_hidden()
    assert page.evaluate("Promise.all([...document.images].map(image => image.decode())).then(all => all.length)") == 40
    page.click("#statuses .wrong")
    assert get_card_numbers(page) == set(range(30, 39))
    page.select_option("#facet", label="parity: odd")
    assert get_card_numbers(page) == {31, 33, 35, 37}
    page.fill("#search", "NUMBER 33")
    assert (get_card_numbers(page), page.inner_text("#count")) == ({33}, "1 of 40")
    page.click("#cards .card")
    for text in ("Number 33?", "B. right 33", "A. left", "parity: odd"):
        assert text in page.inner_text("dialog")
    page.keyboard.press("Escape")
    page.fill("#search", "")
    page.click("#statuses .error")
    assert get_card_numbers(page) == {39}


def test_markup_is_escaped_and_chinese_is_searchable(tmp_path, report_opener):
    def add_markup(number, row):
        return row | {
            "question": f"Number {number} {MARKUP}",
            "tags": {MARKUP: f"{MARKUP}{number}", "__proto__": "x"},
        }

    model = ScriptedModel(lambda request: (MARKUP, "这是鹭堡。")[get_question_number(request)])
    result = eyechart.run(write_quiz(tmp_path, range(2), add_markup), model=model, out="run")
    result.summary.model = "<img src=beacon.png onerror=window.hit=1>"
    result.summary.notes.append(MARKUP)
    for runs in ([result], [result, "run"]):
        page = report_opener(*runs)
        assert set(page.locator("#cards .reply").all_text_contents()) == {MARKUP, "这是鹭堡。"}
        assert result.summary.model in page.inner_text("main")
        assert page.evaluate("[window.hit, document.scripts.length, document.images.length]") == [None, 2, 2]
        page.fill("#search", "鹭堡")
        assert get_card_numbers(page) == {1}
        assert page.locator("#cards .reply").first.get_attribute("lang") == "zh"


def test_content_security_policy_blocks_an_injected_script(tmp_path, browser):
    path = eyechart.report(make_synthetic_result("m", [True])).path
    path.write_bytes(path.read_bytes().replace(b"<footer>", b"<script>window.hit = 1</script><footer>"))
    with browser.new_page(offline=True) as page:
        page.goto(path.absolute().as_uri())
        assert (page.evaluate("window.hit"), page.locator("#cards .card").count()) == (None, 1)


def test_comparison_filters_to_the_disagreements(tmp_path, report_opener):
    quiz = write_quiz(tmp_path, range(12))
    page = report_opener(run_quiz(quiz, "first", range(6)), run_quiz(quiz, "second", range(2, 9), failed_numbers=[0]))
    page.click("#statuses .only-1")
    assert get_card_numbers(page) == {6, 7, 8}
    assert page.locator("#cards .card").first.locator(".answer").count() == 2


def test_retrieval_query_shows_its_nearest_neighbors(tmp_path, report_opener):
    write_quiz(tmp_path, range(2))
    neighbors = [
        {"image": str(tmp_path / "photos" / f"{index}.png"), "label": name, "similarity": 0.9 - index / 10}
        for index, name in enumerate(("yes", "no"))
    ]
    extra = pl.lit(json.dumps({"value": 0.5, "neighbours": neighbors}))
    page = report_opener(make_synthetic_result("m", [True], kind=pl.lit("label"), extra=extra))
    assert page.locator(".neighbors img").count() == 2
    page.set_viewport_size({"width": 360, "height": 700})
    page.click("#cards .card")
    assert page.inner_text("dialog .neighbors").split() == [
        *["Nearest", "neighbors:", "class", "and", "similarity"],
        *["yes", "0.90", "no", "0.80"],
    ]
    assert "yes" in page.inner_text("dialog .neighbors .correct")
    assert page.eval_on_selector("dialog", "dialog => dialog.scrollWidth <= dialog.clientWidth")


def test_page_fits_the_width_of_a_phone(tmp_path, report_opener):
    data = write_hvcu_data(tmp_path)
    runs = [eyechart.run(data, model=ScriptedModel(lambda _: "A" * 500, name), out=name) for name in "ab"]
    for selected_runs in (runs[:1], runs):
        page = report_opener(*selected_runs)
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def get_focused_id(page):
    return page.evaluate("document.activeElement.querySelector('.id')?.textContent ?? document.activeElement.id")


def test_page_works_by_keyboard(report_opener):
    page = report_opener(make_synthetic_result("m", np.arange(20) > 3))
    page.focus("nav a[href='#gallery']")
    page.keyboard.press("Enter")
    focused_ids = []
    for _ in range(18):  # 3 statuses, the filter, the search, 12 cards and the button
        page.keyboard.press("Tab")
        focused_ids.append(get_focused_id(page))
    assert focused_ids[3:] == ["facet", "search", *page.locator("#cards .id").all_text_contents(), "more"]
    page.keyboard.press("Enter")
    question_id = page.locator("#cards .id").nth(12).text_content()
    assert get_focused_id(page) == question_id
    for key in ({"key": "f", "ctrlKey": True}, {"key": "F5"}):
        script = "key => document.activeElement.dispatchEvent(new KeyboardEvent('keydown', {...key, cancelable: true}))"
        assert page.evaluate(script, key)
    for open_key, close_key in (("Enter", "Escape"), ("Space", "Enter")):
        page.keyboard.press(open_key)
        assert page.inner_text("dialog[open] .id") == question_id
        page.keyboard.press(close_key)
        assert page.locator("dialog").is_hidden()
        assert get_focused_id(page) == question_id


def test_view_survives_reload_sharing_and_history(report_opener):
    def get_view():
        status = page.get_attribute("#statuses [aria-pressed=true]", "value")
        controls = (status, page.input_value("#facet"), page.input_value("#search"))
        return controls, get_card_numbers(page), page.locator("dialog[open] .id").all_text_contents()

    tags = pl.format('{{"a&b=#":"{} %+"}}', pl.col("n") % 2)
    page = report_opener(make_synthetic_result("m", np.arange(80) < 40, tags=tags))
    views = [get_view()]
    for action in (
        lambda: page.click("#statuses .wrong"),
        lambda: page.select_option("#facet", label="a&b=#: 1 %+"),
        lambda: page.type("#search", "so is 7"),
        lambda: page.click("#cards .card"),
    ):
        action()
        views.append(get_view())
    assert views[-1][1] == {47, 57, 67, 71, 73, 75, 77, 79}
    page.reload()
    assert get_view() == views[-1]
    shared_url = page.url
    for view in reversed(views[:-1]):
        page.go_back()
        assert get_view() == view
    page.goto(shared_url)
    assert get_view() == views[-1]
    page.click("#close")
    page.click("nav a[href='#tables']")
    assert get_view() == views[-2]
    page.goto(shared_url.partition("#")[0] + "#gallery?status=absent&question=absent&limit=x&%")
    assert page.inner_text("#count") == "0 of 80"
    page.click("#chips button")
    page.click("#more")
    page.reload()
    assert len(get_card_numbers(page)) == 60


def test_ties_are_stated_and_charts_filter_the_gallery(report_opener):
    number = np.arange(120)
    gold = pl.format("class {}", pl.col("n") % 40)
    columns = {"kind": pl.lit("label"), "gold": gold, "prediction": pl.lit("weed & <co>")}
    is_correct = (number % 40 == 0) | (number == 1)
    page = report_opener(
        make_synthetic_result("m", is_correct, tags=pl.format('{{"third":"{}"}}', pl.col("n") // 40), **columns)
    )
    assert page.locator(".ranked .name").all_text_contents() == ["class 0 n = 3", "class 1 n = 3", "38 tie at 0.0"]
    assert page.locator(".top .name").all_text_contents() == ["38 tie at 3"]
    page.click(".ranked summary")
    page.click(".top summary")
    assert page.locator(".ranked .full-list a:visible").count() == 40
    assert page.inner_text(".top .full-list a >> nth=-1").split("\n") == ["39", "class 1 → weed & <co>", "2"]
    for selector, expected_numbers in (
        (".ranked .row >> nth=1", {1, 41, 81}),
        (".ranked .full-list a:has-text('class 39')", {39, 79, 119}),
        (".top .full-list a >> nth=-1", {41, 81}),
        (".hero .legend .correct a", {0, 1, 40, 80}),
    ):
        page.click(selector)
        assert get_card_numbers(page) == expected_numbers
        assert page.eval_on_selector("#count", "element => element.getBoundingClientRect().top < innerHeight")
    for selector, count in ((".ranked .row >> nth=2", 114), (".bars .row >> nth=1", 40)):
        page.click(selector)
        assert page.inner_text("#count") == f"{count} of 120"
    page.click("#chips button")
    for query, expected_numbers in (("so 117 IS", {117}), (" q1 ", {1}), ('"is 11 so"', {11}), ("１１７ so", {117})):
        page.fill("#search", query)
        assert get_card_numbers(page) == expected_numbers


def test_comparison_counts_agree_with_its_tables_and_outcomes_are_in_words(report_opener):
    def make_run(name, statuses):
        status = pl.Series([{"c": "correct", "w": "wrong", "u": "unreadable", "e": "error"}[key] for key in statuses])
        score = pl.when(status != "error").then((status == "correct").cast(pl.Float64))
        return make_synthetic_result(name, status == "correct", status=status, score=score)

    runs = [make_run("a", "cccwuuwcec"), make_run("b", "cwucuwwew"), make_run("c", "wwcwwwwww")]
    page = report_opener(*runs[:2])
    labels = page.locator("#statuses button").all_text_contents()
    expected_labels = ["all10", "only a correct2", "only b correct1", "all correct1", "none correct3"]
    assert labels == [*expected_labels, "with an error2", "in one run only1"]
    assert page.locator("figure:has(h3:text-is('Disagreements')) td").all_text_contents() == ["a", "b", "2", "1"]
    page.click("#statuses .wrong")
    assert get_card_numbers(page) == {4, 5, 6}
    page.click("#statuses .only-1")
    assert page.locator("#cards .answer .head").all_text_contents() == ["awrong", "bcorrect"]
    page = report_opener(*runs)
    page.click(".row:has-text('a correct, c not')")
    assert get_card_numbers(page) == {0, 1, 7}


def test_varied_replies_and_the_span_are_readable_on_a_phone(tmp_path, report_opener):
    def reply(request):
        return "🌸 <b> " * 900 + ("final: B" if request.images else "no image: B") + "\r\nDone."

    def score_letter(answer):
        start = answer.reply.rindex("B")
        return Score(float(answer.gold == "B"), "B", span=(start, start + 1), rule="last_letter")

    quiz = write_quiz(tmp_path, [1])
    page = report_opener(eyechart.run(quiz, model=ScriptedModel(reply), scorer=score_letter, blind=True, circular=True))
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.eval_on_selector(
        "#cards mark",
        "mark => mark.getBoundingClientRect().bottom <= mark.parentElement.getBoundingClientRect().bottom",
    )
    page.click(".row:has-text('blind') >> nth=0")
    page.click("#cards .card")
    page.click("dialog summary >> nth=0")
    text = page.inner_text("dialog")
    for expected in ("final: B\nDone.", "no image: B", "circular: 1 of 4 correct", "Rotation 3", "last_letter"):
        assert expected in text
    assert page.locator("dialog mark:visible").all_text_contents() == ["B"] * 5
    assert page.eval_on_selector("dialog", "dialog => dialog.scrollWidth <= dialog.clientWidth")
