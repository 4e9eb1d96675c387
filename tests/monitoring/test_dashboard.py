"""The dashboard in a real browser. Each test leaves a screenshot in its temporary folder."""

import os
import shutil
import signal
import time

import pytest
from selenium import webdriver

from clusters import TOKEN, eventually
from grainflow_broker.monitor.access import read_only_token
from logbook import Logbook
from web import http_port

pytestmark = pytest.mark.slow

WORKER = "<img/src='x'/onerror=\"document.title='run'\">"
JOB = "</td><script>document.title='run'</script><b>&amp;"


@pytest.fixture
def browser(tmp_path):
    program, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("no browser: install chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = ["--headless=new", "--window-size=1280,1100", "--disable-dev-shm-usage", "--no-proxy-server"]
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):  # it has no sandbox for root
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser
        browser.save_screenshot(tmp_path / "dashboard.png")


def texts(browser, selector):
    """Of those that are in sight. In one step, since the page keeps changing."""
    script = (
        "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility()).map(e => e.textContent)"
    )
    return browser.execute_script(script, selector)


def idle_percents(browser):
    return [int(text.removesuffix("% idle")) for text in texts(browser, "#rows .number")]


def pixel(browser, selector, x):
    """The colour halfway up each canvas, at the fraction `x` of its width."""
    script = """return [...document.querySelectorAll(arguments[0])].map(canvas => "#" +
        [...canvas.getContext("2d").getImageData(arguments[1] * canvas.width, canvas.height / 2, 1, 1).data.slice(0, 3)]
        .map(part => part.toString(16).padStart(2, "0")).join(""))"""
    return browser.execute_script(script, selector, x)


def test_it_is_live_makes_idle_time_plain_and_shows_names_as_text(browser, tcp, tmp_path):
    port = http_port(tcp.start_broker("--http", "0"))
    browser.get(f"http://127.0.0.1:{port}/")
    eventually(lambda: texts(browser, "#no-jobs") and texts(browser, "#no-timeline"))
    browser.find_element("css selector", "#windows [value='10']").click()

    names = [WORKER, "__proto__"]
    for name in names:
        tcp.start_worker(name)
    client, book = tcp.client(), Logbook(tmp_path)
    client.wait_for_workers(2, timeout=60)
    client.map(time.sleep, [0.01] * 20, name="earlier")
    with client.job(lambda x, hold: book.square(x) if hold else time.sleep(0.02), range(10), name=JOB) as job:
        for _ in range(3):
            job.run(False)
        handle = job.start(True)
        (holder,) = eventually(book.holders)
        busy = names.index(holder)
        row = [JOB, job.id[:8], "running", "3", "9/10"]
        eventually(lambda: texts(browser, "#jobs tbody tr:first-child td")[:5] == row)
        eventually(lambda: (idle := idle_percents(browser)) and idle[1 - busy] - idle[busy] > 40)
        idle_colour = browser.execute_script("return getComputedStyle(document.body).getPropertyValue('--idle')")
        eventually(lambda: pixel(browser, "#rows canvas", 0.99)[1 - busy] == idle_colour)
        assert pixel(browser, "#rows canvas", 0.99)[busy] != idle_colour
        for selector in ("#rows .name", "#shares-key span", "#workers td:first-child"):
            assert texts(browser, selector) == names
        assert texts(browser, "#shares-job") == [JOB] and pixel(browser, "#shares", 0.1) != ["#000000"]
        book.release()
        counts = handle.result().counts
        chart = browser.find_element("id", "shares")
        eventually(lambda: chart.get_attribute("aria-label").startswith("Round 3: done"))
        assert f"{holder}: {10 * counts[holder]}% ({counts[holder]})" in chart.get_attribute("aria-label")

        browser.find_element("css selector", "#jobs tr.ended button").click()
        eventually(lambda: texts(browser, "#shares-job") == ["earlier"])
    assert browser.title == "grainflow" and not browser.find_elements("css selector", "main :is(img, script, b)")
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []


def test_it_takes_the_read_only_token_and_outlasts_the_broker(browser, tcp):
    port = tcp.reserve_port()
    tcp.start_broker("--http", f"0.0.0.0:{port}")
    browser.get(f"http://anyone:{read_only_token(TOKEN)}@127.0.0.1:{port}/")
    eventually(lambda: texts(browser, "#worker-count") == ["0"])
    tcp.signal_host(tcp.broker, signal.SIGKILL)
    assert "No answer from the broker" in eventually(lambda: texts(browser, "#trouble"))[0]
    tcp.start_broker("--http", f"0.0.0.0:{port}")
    tcp.start_worker("back")
    eventually(lambda: texts(browser, "#rows .name") == ["back"] and not texts(browser, "#trouble"))
