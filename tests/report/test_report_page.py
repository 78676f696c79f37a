"""The page, in Chromium."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

HOSTILE = ["</script><script>window.ran=1</script>", "<img src=x onerror=ran=1>", "=1+1", "<!--"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, run, tmp_path):
    """Opens the page for a profile. The test fails if the page complains or loads anything."""
    page = browser.new_page(viewport={"width": 1280, "height": 720}, offline=True)
    path = tmp_path / "report.html"
    faults = []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("request", lambda sent: sent.url == path.as_uri() or faults.append(sent.url))

    def show(*words, command="report"):
        run(command, *words, "-o", path)
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert faults == []


def column(page, position):
    return page.locator(f"#table .rows .row > :nth-child({position})")


def pixels(page, chart, colour):
    count_pixels = """(canvas, colour) => {
        const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext('2d');
        copy.drawImage(canvas, 0, 0);
        const {data} = copy.getImageData(0, 0, canvas.width, canvas.height);
        const wanted = parseInt(styleOf(colour).slice(1), 16);
        const view = new DataView(data.buffer);
        return data.filter((_, i) => i % 4 === 0 && view.getUint32(i) >>> 8 === wanted).length;
    }"""
    return page.locator(f"#{chart} canvas").first.evaluate(count_pixels, colour)


def test_the_first_screen_answers_three_questions(show, chain, run):
    page = show(chain())
    half = run("plan", chain(), "--budget", "50%", "--json")
    cost = half["step_seconds"] / half["unplanned_step_seconds"] - 1
    expect(page.locator("#peak .figure")).to_contain_text("136 MiB")
    expect(page.locator("#holds .figure")).to_have_text("88%activations, 120 MiB")
    expect(page.locator("#holds .line").first).to_contain_text("net.[0-11]")
    expect(page.locator("#target .figure")).to_contain_text(f"{cost:+.1%}")
    for name in ["peak", "holds", "target", "before", "after"]:
        expect(page.locator(f"#{name}")).to_be_in_viewport(ratio=1)


def test_a_step_that_is_over_its_device_is_planned_for_that(show, chain):
    page = show(chain(change=lambda profile: profile["device"].update(capacity_bytes=100 * 2**20)))
    expect(page.locator("#peak .figure")).to_have_text("136 MiBover the device's 100 MiB")
    expect(page.locator("#target")).to_contain_text("What fitting the device would cost")
    expect(page.locator("#after-caption")).to_contain_text("Planned for 92.0 MiB")
    expect(page.locator("#largest .rows .row").first).to_contain_text("u8[10485760]aten::mm")
    assert pixels(page, "before", "ink") > 100
    assert pixels(show(chain()), "before", "ink") == 0


def test_half_may_be_out_of_reach(show, chain):
    expect(show(chain(2)).locator("#target .figure")).to_have_text("Out of reach")


def test_the_charts_show_the_plan_that_is_given(show, chain, run):
    run("plan", chain(), "--budget", "100MiB", "--strategy", "swap", "-o", "plan.json")
    page = show(chain(), "--plan", "plan.json")
    expect(page.locator("#after-caption")).to_contain_text("Planned for 100 MiB")
    expect(page.locator("#method-legend")).to_contain_text("swap")
    expect(page.locator("#method-legend")).not_to_contain_text("recompute")
    assert pixels(page, "before", "activation") > pixels(page, "after", "activation") > 1000
    assert pixels(page, "lifetimes", "swap") > 100
    assert pixels(page, "lifetimes", "recompute") == 0
    assert pixels(page, "curve", "accent") > 100


def test_a_chart_zooms_and_names_the_op_under_the_pointer(show, chain):
    page = show(chain())
    box = page.locator("#before").bounding_box()
    start, y = box["x"] + 80, box["y"] + 150
    page.mouse.move(start + 300, y)
    expect(page.locator("#tooltip b").first).to_have_text("aten::mm_backward")
    page.mouse.move(start, y)
    page.mouse.down()
    page.mouse.move(start + 60, y, steps=2)
    page.mouse.up()
    page.mouse.move(start + 300, y)
    expect(page.locator("#tooltip b").first).to_have_text("aten::mm")
    page.mouse.dblclick(start + 300, y)
    page.mouse.move(start + 301, y)
    expect(page.locator("#tooltip b").first).to_have_text("aten::mm_backward")


def test_a_narrow_window_needs_no_sideways_scrolling(show, chain):
    page = show(chain())
    page.set_viewport_size({"width": 400, "height": 800})
    page.wait_for_function("() => document.querySelector('#before canvas').offsetWidth < 400")
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_modules_sort_fold_and_lead_to_their_ops(show, chain):
    page = show(chain(change=lambda profile: profile["ops"][7].update(device_seconds=1)))
    page.get_by_role("button", name="time", exact=True).click()
    expect(column(page, 1).nth(2)).to_have_text("7")
    page.get_by_label("Submodules of net").click()
    expect(column(page, 1)).to_have_text(["(all)", "net"])
    page.get_by_role("searchbox").fill("NET.1")
    expect(column(page, 1)).to_have_text(["(all)", "net", "1", "10", "11"])
    column(page, 2).nth(2).get_by_role("button").click()
    expect(column(page, 4)).to_have_text(["net.1", "net.1"])


def test_ops_sort_and_are_found_by_source_line(show, chain):
    page = show(chain(100))
    page.get_by_role("tab", name="Ops").click()
    page.locator("#table .grid").evaluate("grid => { grid.scrollTop = grid.scrollHeight; }")
    expect(column(page, 1).last).to_have_text("199")
    page.get_by_role("button", name="peak", exact=True).click()
    expect(column(page, 1).first).to_have_text("100")
    page.locator("#table [aria-sort] button").click()
    expect(column(page, 1).first).to_have_text("0")
    page.get_by_role("searchbox").fill("backward net.py:42")
    expect(column(page, 1)).to_have_text(["158"])


def test_names_stay_text(show, chain):
    def name_all(profile):
        profile["model"]["name"] = profile["device"]["name"] = HOSTILE[0]
        for op in profile["ops"]:
            op["name"] = op["source"] = op["arguments"] = HOSTILE[1]

    modules = [name.replace(".", "_") for name in HOSTILE] + ["LOWTIDE_DATA", "__proto__"]
    page = show(chain(modules, change=name_all))
    expect(page.locator("h1")).to_have_text(HOSTILE[0])
    expect(column(page, 1)).to_have_text(["(all)", *modules])
    page.locator("#before").hover()
    expect(page.locator("#tooltip b").first).to_have_text(HOSTILE[1])
    for tab in page.get_by_role("tab").all():
        tab.click()
    assert page.locator("img").count() == 0
    assert page.evaluate("window.ran") is None


def test_a_notebook_shows_the_page_in_a_frame_of_its_own(browser, chain, tmp_path):
    import lowtide

    name = '"></iframe>&amp;' + HOSTILE[0]
    profile = lowtide.Profile.load(chain(change=lambda data: data["model"].update(name=name)))
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f"<h1>Notebook</h1>{profile._repr_html_() * 2}")
    with browser.new_page() as page:
        page.goto(notebook.as_uri())
        expect(page.locator("h1")).to_have_text("Notebook")
        for frame in page.locator("iframe").all():
            frame.scroll_into_view_if_needed()  # Chromium puts off the drawing of one out of sight.
            expect(frame.content_frame.locator("h1")).to_have_text(name)
            expect(frame.content_frame.locator("#curve canvas").first).to_be_visible()
        assert len(page.frames) == 3


@pytest.mark.parametrize("blocks", [0, 3])
def test_a_profile_of_times_has_tables_only(show, chain, blocks):
    def keep_times(profile):
        profile.update(mode="time", values=[])
        for op in profile["ops"]:
            op.update(inputs=[], outputs=[], start_bytes=0, peak_bytes=0, end_bytes=0)

    page = show(chain(blocks, change=keep_times))
    expect(page.locator("#times-only")).to_be_visible()
    page.get_by_role("tab", name="Ops").click()
    expect(column(page, 1)).to_have_count(2 * blocks)


def test_advice_is_plotted_and_its_names_stay_text(show, tmp_path):
    advice = json.loads((Path(__file__).parents[1] / "data" / "advice_v1.json").read_text())
    advice["machine"], advice["notes"] = HOSTILE[0], HOSTILE
    advice["methods"].append(advice["methods"][1] | {"name": HOSTILE[1], "user_measured": True})
    (tmp_path / "advice.json").write_text(json.dumps(advice))
    page = show("advice.json", command="advise")
    expect(page.locator("#advice-answer .figure")).to_contain_text(f"Batch {advice['best_batch']}")
    expect(page.locator("#setting")).to_contain_text(HOSTILE[0])
    expect(page.locator("#advice-legend")).to_contain_text(HOSTILE[1])
    expect(page.locator("#advice-methods .rows .row")).to_have_count(5)
    for chart in ["throughput", "memory"]:
        expect(page.locator(f"#advice-{chart}")).to_be_in_viewport(ratio=1)
        page.locator(f"#advice-{chart}").hover()
        expect(page.locator("#tooltip")).to_contain_text(HOSTILE[1])
        assert pixels(page, f"advice-{chart}", "ink") > 100
    assert page.evaluate("window.ran") is None
