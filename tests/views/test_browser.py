"""The pages, in a real browser."""

import json
import math
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from sample_tables import CULPRIT, culprit, error_map, run_full_of_markup, sample_run, sample_sweep, tensor

from parity_runner.tables.store import concat
from parity_runner.views.files import write_views

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"]
        )
        yield chromium
        chromium.close()


@pytest.fixture
def show(browser, tmp_path):
    """Open the page of some tables, offline. It may log no error, and load nothing but itself."""
    context = browser.new_context(offline=True)
    page, problems, requests = context.new_page(), [], set()
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: requests.add(request.url))
    address = (tmp_path / "report.html").as_uri()

    def open_page(tables, fragment=""):
        write_views(tables, tmp_path)
        page.goto(address + fragment)
        return page

    yield open_page
    context.close()
    assert (problems, requests) == ([], {address})


def column(page, number, table="#layers"):
    return page.locator(f"{table} tbody tr td:nth-child({number})").all_inner_texts()


def sort_by(page, heading):
    page.get_by_role("button", name=heading, exact=False).first.click()


def height(locator):
    return float(locator.locator("circle").first.get_attribute("cy"))


def test_a_runs_page_gives_the_verdict_the_culprit_and_the_environments(show):
    page = show(sample_run("mismatch"))
    expect(page.locator("h1")).to_contain_text("mismatch resnet18")
    expect(page.locator(".summary")).to_have_text("The reason for mismatch.")
    expect(page.locator(".facts")).to_contain_text("op: aten.silu_backward")
    assert page.locator("figcaption").all_inner_texts() == ["Forward pass", "Backward pass"]
    differences = page.locator("#environments td").all_inner_texts()
    assert differences == ["conv_tf32", "true", "false", "dtype", "float32", "float64"]
    page.locator("#graph summary").click()
    expect(page.get_by_text("SiluBackward0")).to_be_visible()


def test_the_steps_are_plotted_with_the_bad_one_marked_and_a_nan_on_top(show):
    steps = [
        {"step": step, "verdict": "round_off", "candidate_loss": 1 / step, "reference_loss": 1 / step}
        | {"weight_distance": 1e-8 * step, "twin_distance": 2e-8 * step}
        for step in range(1, 5001)
    ]
    steps[1233] |= {"verdict": "mismatch", "candidate_loss": math.nan}
    page = show(sample_run("mismatch", steps=steps, culprit_step=1234))
    loss, distance = page.locator("#steps figure").all()
    expect(loss).to_contain_text("step 1,234, mismatch")
    expect(distance).to_contain_text("twins that differ only by round-off: 1.0e-04")
    heights = loss.locator("circle").evaluate_all("dots => dots.map(dot => +dot.getAttribute('cy'))")
    assert len(heights) < 1000 and all(map(math.isfinite, heights))
    assert height(loss.locator(".mark", has=page.locator(".ring"))) == min(heights)


def test_the_culprit_stands_out_among_thousands_and_opens_its_row(show):
    page = show(sample_run("mismatch", layers=1500))
    backward = page.locator("figure").nth(1)
    mark = backward.locator(".culprit")
    expect(mark.locator("text")).to_have_text(CULPRIT)
    allowance = float(backward.locator(".allowance").get_attribute("points").split(",")[-1])
    assert height(mark) < allowance < height(backward.locator(".mark.round_off").last)
    assert backward.locator(".mark").count() <= 400
    assert column(page, 2)[0] == CULPRIT
    mark.locator("circle").first.click()
    expect(page.locator("#layers .more")).to_contain_text("scaled by 1.01")


def test_a_culprit_with_no_error_to_measure_is_marked_too(show):
    missing = tensor(5, "backward", 1, verdict="mismatch", cause="missing", error=None, allowance=None)
    page = show(
        sample_run("mismatch", tensors=[tensor(6, "backward", 0), missing], culprit_module="features.5")
    )
    expect(page.locator(".culprit text")).to_have_text("features.5")
    assert height(page.locator(".culprit")) < height(page.locator(".mark.round_off"))


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_map_draws_a_wrong_channel_as_a_stripe_in_shades_ordered_by_lightness(show, scheme):
    rows = [culprit(error_map=error_map()), culprit(), culprit(error_map='{"cells": 3')]
    page = show(sample_run("mismatch", culprits=rows))
    page.emulate_media(color_scheme=scheme)
    (figure,) = page.locator("#maps figure").all()
    for words in (f"Culprit 1: {CULPRIT}", "dimension 1 (channel): 0 to 5", "0 to 99, 2 to a cell", "NaN"):
        expect(figure).to_contain_text(words)
    ground, stripe = (figure.locator(part).bounding_box() for part in (".ground", "path.shade-5"))
    assert stripe["width"] == pytest.approx(ground["width"], rel=0.02)
    assert (stripe["y"] - ground["y"]) / ground["height"] == pytest.approx(3 / 6, abs=0.02)
    colours = figure.locator(".key[class*=shade]").evaluate_all(
        "keys => keys.map(k => getComputedStyle(k, '::before').backgroundColor.match(/\\d+/g).map(Number))"
    )
    lightness = [0.2 * red + 0.7 * green + 0.1 * blue for red, green, blue in colours]
    assert len(set(lightness)) == 6 and lightness == sorted(lightness, reverse=scheme == "light")


def test_the_layer_table_sorts_by_number_and_by_name(show):
    errors = {10: 1e-3, 9: math.inf, 2: 9e-7, 1: None, 3: 0.0}
    page = show(sample_run(tensors=[tensor(n, "forward", n, error=error) for n, error in errors.items()]))
    sort_by(page, "error")
    assert column(page, 8) == ["inf", "1.0e-03", "9.0e-07", "0", ""]
    sort_by(page, "error")
    assert column(page, 8) == ["0", "9.0e-07", "1.0e-03", "inf", ""]
    sort_by(page, "module")
    assert column(page, 2) == [f"features.{layer}" for layer in sorted(errors)]


def test_the_layer_table_filters_all_rows_and_not_only_those_shown(show):
    page = show(sample_run("mismatch", layers=120))
    assert len(column(page, 1)) == 100
    page.get_by_role("button", name="Show more").click()
    assert len(column(page, 1)) == 200
    layers = page.locator("#layers")
    layers.get_by_label("Filter").fill("silu FEATURES.119")
    assert sorted(column(page, 4)) == ["backward", "forward"]
    layers.get_by_label("phase").select_option("forward")
    assert column(page, 4) == ["forward"]
    layers.get_by_label("verdict").select_option("mismatch")
    expect(layers.locator(".matches")).to_have_text("0 of 240 rows")


def test_a_sweeps_grid_opens_each_run_without_the_jobs_folders(show):
    page = show(sample_sweep({("vgg16", 4): "mismatch"}))
    cells = page.locator("#grid tr", has_text="vgg16").locator(".cell")
    assert [text.split()[0] for text in cells.all_inner_texts()] == ["round_off", "mismatch", "round_off"]
    assert cells.locator("small").all_inner_texts() == ["3.5e-04", "error 1.0e-02", "3.5e-04"]
    expect(page.locator("#overview h1")).to_contain_text("Sweep of alexnet and vgg16 over")
    cells.nth(1).click()
    expect(page.locator("#job h1")).to_contain_text("mismatch vgg16, batch 4")
    expect(page.locator("#job .culprit")).to_be_visible()
    assert column(page, 2)[0] == CULPRIT
    page.go_back()
    expect(page.locator("#grid")).to_be_visible()
    page.locator("#jobs").get_by_role("link", name="2").click()
    expect(page.locator("#job h1")).to_contain_text("round_off alexnet, batch 16")


def op_run(name, dtype, verdict="round_off", **columns):
    config = json.dumps({"model": {"source": "op", "name": name}, "dtype": dtype})
    return sample_run(verdict, settings={"model.name": name, "dtype": dtype}, config=config, **columns)


def test_the_coverage_table_counts_each_state_and_opens_its_runs(show):
    runs = [
        op_run("elu", "float32", "mismatch"),
        op_run("elu", "float16", "precision_loss"),
        op_run("<b>mm", "float32", ops_on_cpu=["aten.mm"]),
        op_run("<b>mm", "float16", "crash", error="RuntimeError: mm not implemented for 'Half'"),
        op_run("sin", "float32"),
        op_run("sin", "float16", "crash", error="RuntimeError: bad index"),
        op_run("cos", "float32"),
    ]
    page = show(concat(runs))
    assert [" ".join(row.split()) for row in page.locator("#grid tr").all_inner_texts()] == [
        "op float32 float16",
        "elu wrong loses digits",
        "<b>mm on the CPU missing",
        "sin right fails",
        "cos right",
    ]
    assert page.locator("#counts tr", has_text="right").locator("td").all_inner_texts() == ["2", "0"]
    page.get_by_role("link", name="loses digits").click()
    expect(page.locator("#job h1")).to_contain_text("precision_loss")


def test_a_kernels_sweep_says_what_breaks_it(show):
    verdicts = {1: "round_off", 0.001: "inconclusive", 100: "mismatch"}
    page = show(concat([sample_run(verdicts[scale], settings={"input_scale": scale}) for scale in verdicts]))
    expect(page.locator("#what-breaks-it")).to_contain_text(
        "In float32, it is broken by input_scale=100; input_scale=0.001 could not be judged."
    )


@pytest.mark.parametrize("key", ["batch_size", "micro_batches"])
def test_a_sweep_plots_error_and_distinct_values_against_a_size(show, key):
    runs = [
        sample_run(settings={key: size}, max_abs_diff=size * 1e-6, distinct_values=distinct)
        for size, distinct in [(4, 1), (32, 3), (128, 8)]
    ]
    page = show(concat(runs))
    expect(page.locator("figure")).to_have_count(2)
    for figure in page.locator("figure").all():
        assert figure.locator(".bottom .tick text").all_text_contents() == ["4", "32", "128"]
        first, second, third = map(height, figure.locator(".mark").all())
        assert first > second > third
    page.locator(".mark circle").last.click()
    expect(page.locator("#job-label")).to_have_text(f"{key}=128")


def test_a_sweep_of_200_jobs_draws_only_the_job_that_is_asked_for(show):
    tables = sample_sweep(models=[f"net{number}" for number in range(40)], batch_sizes=(1, 2, 4, 8, 16))
    page = show(tables, "#job-199")
    expect(page.locator("#job h1")).to_contain_text("net39, batch 16")
    assert page.locator("#grid .cell").count() == 200
    assert page.locator("#layers").count() == 1


@pytest.mark.parametrize("jobs", [1, 2])
def test_names_and_messages_stay_text(show, jobs):
    page = show(concat([run_full_of_markup(batch_size=size + 1) for size in range(jobs)]), "#job-1")
    page.locator("#layers .opens").click()
    for place in (
        ".summary",
        ".facts",
        "#maps figcaption",
        "#maps svg",
        ".culprit text",
        "#layers td.name",
        ".more",
        "#environments",
        "footer",
    ):
        expect(page.locator(place)).to_contain_text("</script><img src=x")
    assert page.locator("img").count() == 0
    assert page.title() != "ran"


def test_names_are_code_and_a_reproducer_is_a_link(show, tmp_path):
    (tmp_path / "a #1.py").write_text("")
    rows = [culprit(reproducer="a #1.py"), culprit(reproducer="gone.py")]
    page = show(sample_run("mismatch", summary="`<b>fc</b>` is wrong.", culprits=rows))
    assert page.locator(".summary code").all_inner_texts() == ["<b>fc</b>"]
    expect(page.locator(".summary")).to_have_text("<b>fc</b> is wrong.")
    links = page.locator(".facts a").evaluate_all("links => links.map(link => link.href)")
    assert links == [(tmp_path / "a #1.py").as_uri()]
    expect(page.locator(".facts")).to_contain_text("reproducer: gone.py")


def test_a_column_has_one_format(show):
    sizes = [(2.0, 0.0), (0.25, 0.6), (3e-7, 12.0)]
    rows = [tensor(n, "forward", n, error=error, digits=digits) for n, (error, digits) in enumerate(sizes)]
    page = show(sample_run(tensors=rows))
    assert column(page, 8) == ["2.0e+00", "2.5e-01", "3.0e-07"]
    assert column(page, 11) == ["0.0", "0.6", "12.0"]
