"""The page, in real Chromium. GEMMPICK_SCREENSHOTS names a folder to save pictures of it in."""

import json
import os
import shutil
import subprocess

import pytest
from helpers import service, wait_until

import gemmpick

webdriver = pytest.importorskip("selenium.webdriver")
pytestmark = pytest.mark.chromium
Keys = webdriver.Keys


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with service(log=tmp_path_factory.mktemp("page") / "log") as (_, client):
        yield str(client.base_url)


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for argument in (
        "headless",
        "no-sandbox",
        "disable-dev-shm-usage",
        "no-proxy-server",
        "disable-background-networking",
    ):
        options.add_argument(f"--{argument}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def find(browser, selector):
    return browser.find_element("css selector", selector)


def wait_for(browser, selector, text):
    script = "return document.querySelector(arguments[0])?.innerText ?? ''"
    wait_until(lambda: text in browser.execute_script(script, selector), 30)


def press(browser, *keys):
    webdriver.ActionChains(browser).send_keys(*keys).perform()


def resize(browser, width, height):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def screenshot(browser, name):
    if folder := os.environ.get("GEMMPICK_SCREENSHOTS"):
        browser.save_screenshot(f"{folder}/{name}.png")


def test_the_address_holds_the_query_and_everything_is_drawn(browser, address):
    resize(browser, 1150, 1330)
    browser.get(f"{address}/?M=1000&N=5120&K=2048&dtype=fp16")
    selection = gemmpick.select(1000, 5120, 2048, "fp16", top_k=5)
    wait_for(browser, "#picks", selection.best.name)
    names = [cell.text for cell in browser.find_elements("css selector", "#picks td:first-child")]
    assert names == [*(pick.name for pick in (selection.best, *selection.alternatives)), "cuBLAS"]
    assert find(browser, "[name=dtype]").get_property("value") == "fp16"
    account = gemmpick.explain(1000, 5120, 2048, "fp16").pick
    assert f"{account.tiles[0]} × {account.tiles[1]} tiles" in find(browser, "#tiles").text
    assert len(browser.find_elements("css selector", "#waves rect.ours")) == account.blocks
    assert len(browser.find_elements("css selector", "#roofline circle")) == 2
    assert len(browser.find_elements("css selector", "#sweep circle.second")) > 3
    fetched = browser.execute_script("return performance.getEntriesByType('resource').map(e => e.name)")
    assert all(name.startswith(address) for name in fetched)
    assert browser.get_log("browser") == []
    screenshot(browser, "page")


def test_it_works_by_keyboard_and_the_back_button_returns(browser, address):
    browser.get(f"{address}/?M=7&N=4096&K=4096")
    wait_for(browser, "#sweep", "M = 7.")
    press(browser, Keys.END, Keys.BACKSPACE, "16", Keys.TAB, "50,257", Keys.TAB, "768", Keys.ENTER)
    wait_for(browser, "#warnings", "50264")
    assert browser.current_url.endswith("?M=16&N=50%2C257&K=768")
    press(browser, *[Keys.TAB] * 9, Keys.ENTER)
    wait_for(browser, "#copied", "the source")
    assert "@triton.jit" in find(browser, "#copy-text").get_property("value")
    browser.back()
    wait_for(browser, "#sweep", "M = 7.")


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on PATH")
def test_the_copied_command_gives_the_pick(browser, address):
    browser.get(f"{address}/?M=33&N=512&K=512&backends=cutlass")
    wait_for(browser, "#headline", "cutlass")
    find(browser, "#copy-curl").click()
    wait_for(browser, "#copied", "the command")
    command = find(browser, "#copy-text").get_property("value")
    answer = json.loads(subprocess.check_output(f"{command} --noproxy '*'", shell=True))
    assert answer["best"]["name"] == gemmpick.select(33, 512, 512, backends=["cutlass"]).best.name


def test_bad_input_is_named_and_stays_text(browser, address):
    browser.get(f"{address}/?M=<b>8</b>&N=8&K=8")
    wait_for(browser, "#error", "<b>8</b>")
    assert find(browser, "[aria-invalid]").get_attribute("name") == "M"
    assert not find(browser, "#answer").is_displayed()


def test_a_narrow_window_needs_no_sideways_scrolling(browser, address):
    resize(browser, 340, 2300)
    browser.get(f"{address}/?M=20000&N=128256&K=4096&gpu=h200")
    wait_for(browser, "#waves", "more, all full")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 340
    screenshot(browser, "narrow")


def test_it_asks_for_the_token_and_keeps_it_out_of_the_address(browser, tmp_path):
    with service(log=tmp_path / "log", GEMMPICK_TOKEN="sesame") as (_, client):
        browser.get(str(client.base_url))
        wait_for(browser, "#error", "token")
        press(browser, "sesame", Keys.ENTER)
        wait_for(browser, "#headline", "µs")
        assert "sesame" not in browser.current_url
