"""The dashboard in a real browser: `make test-dashboard`."""

import csv
import os
import pty
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import chromium, signed_in
from tests.dashboard.scene import scene
from tests.harness import SPLICE, until

PAGES = ["/", "/hosts/gpu-1", "/hosts/mig-1", "/devices/gpu-1_0000:13:00.0", "/capacity", "/history", "/usage"]
PAGES += ["/explain", "/explain?what=flavor:train.5xh100", "/hosts/none", "/hosts/smartnic-1"]
# Each piece of text whose contrast with what is behind it is under WCAG's 4.5.
FAINT = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext('2d', {willReadFrequently: true});
  const rgba = colour => {
    canvas.clearRect(0, 0, 1, 1); canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1);
    return [...canvas.getImageData(0, 0, 1, 1).data];
  };
  const light = colour => rgba(colour).slice(0, 3).map(c => c / 255)
    .map(c => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4)
    .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = e => e.matches('.slice') ? getComputedStyle(e.querySelector('rect')).fill
    : rgba(getComputedStyle(e).backgroundColor)[3] ? getComputedStyle(e).backgroundColor : behind(e.parentElement);
  return [...document.querySelectorAll('body :not(title, option)')]
    .filter(e => [...e.childNodes].some(n => n.nodeType == Node.TEXT_NODE && n.data.trim()))
    .filter(e => {
      const style = getComputedStyle(e), ratio = light(e.closest('svg') ? style.fill : style.color) / light(behind(e));
      return Math.max(ratio, 1 / ratio) < 4.5;
    }).map(e => e.textContent);
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with scene(tmp_path_factory.mktemp("scene")) as server:
        yield server


def press(page, name):
    """Tab to the control with this name, which must show that it has the focus, and press Enter."""
    for _ in range(60):
        page.keyboard.press("Tab")
        label, shown = page.evaluate("""() => {
          const e = document.activeElement, card = e.querySelector(':scope > .card');
          const shown = card ? getComputedStyle(card).strokeWidth != '1px' : getComputedStyle(e).outlineStyle != 'none';
          return [e == document.body ? '' : e.getAttribute('aria-label') || e.textContent, shown];
        }""")
        if re.match(name, label.strip()):
            assert shown
            return page.keyboard.press("Enter")
    raise AssertionError(f"The keyboard does not reach {name}.")


def test_an_operator_finds_a_broken_gpu_and_cleans_disables_and_enables_it_by_keyboard_alone(browser, site):
    with browser.new_context() as context:
        page, address = context.new_page(), site.broken.partition("_")[2]
        page.goto(site.url)
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type(site.token + "\n")
        page.get_by_role("heading", name="Fleet").wait_for()
        for control, then in (
            ("Broken", "**/?tone=broken"),
            ("gpu-1", "**/hosts/gpu-1"),
            (f"gpu {address}", "**/devices/*"),
        ):
            press(page, control)
            page.wait_for_url(then)
        expect(page.get_by_role("main")).to_contain_text("Input/output error")
        site.hosts["gpu-1"].set(address, reset_fails=False)
        press(page, "Clean…")
        press(page, "Clean gpu-1")
        page.wait_for_url("**done=clean")
        until(lambda: site.admin.device(site.broken).state == "free")
        for verb, state in (("Disable", "disabled"), ("Enable", "free")):
            press(page, verb)
            page.wait_for_url(f"**done={verb.lower()}")
            assert site.admin.device(site.broken).state == state
        past = page.get_by_role("region", name="History").locator(".state").all_inner_texts()
        assert past[:6] == ["enabled", "disabled", "cleaning", "quarantined", "cleaning", "held"]
        press(page, "Sign out")
        expect(page.get_by_label("Token")).to_be_visible()


def test_the_picture_gives_each_slice_its_holder_and_its_share_of_the_gpu(browser, site):
    with signed_in(browser, site) as page:
        page.goto(f"{site.url}/hosts/mig-1")
        large, small = (page.locator(".slice", has_text=name).locator("rect") for name in ("embed", "notebook-1"))
        assert large.bounding_box()["width"] / small.bounding_box()["width"] == pytest.approx(4, rel=0.05)
        assert page.locator(".slice.held").count() == 7
        page.goto(f"{site.url}/hosts/gpu-1")
        picture = page.get_by_role("region", name="Topology")
        assert [picture.get_by_text(name).count() for name in ("NUMA node", "PCIe switch")] == [2, 4]
        assert picture.locator(".slice.held", has_text="llm-train").count() == 4
        assert [link.locator("circle").count() for link in picture.locator(".link").all()] == [4, 4]
        page.goto(f"{site.url}/hosts/fpga-1")
        assert [picture.locator(f".slice.{tone}", has_text="gzip-").count() for tone in ("held", "free")] == [1, 1]
        page.goto(f"{site.url}/hosts/smartnic-1")
        card, held = picture.locator(".together").bounding_box(), picture.locator(".slice.held").all()
        assert [0 < each.bounding_box()["y"] - card["y"] < card["height"] for each in held] == [True, True]


def test_a_flavor_that_does_not_fit_leads_to_the_reason_and_usage_downloads(browser, site):
    with signed_in(browser, site, site.tokens["member"]) as page:
        page.get_by_role("link", name="Explain flavor train.5xh100").click()
        expect(page.get_by_role("status")).to_contain_text("No host fits flavor train.5xh100")
        expect(page.get_by_role("main")).to_contain_text("hw:pci_numa_affinity_policy=preferred")
        page.get_by_label("Flavor or profile").select_option("one-gpu")
        page.get_by_role("button", name="Explain", exact=True).click()
        expect(page.get_by_role("status")).to_contain_text("Profile one-gpu fits 3 of")
        page.get_by_role("link", name="Usage").click()
        with page.expect_download() as download:
            page.get_by_role("button", name="Download CSV").click()
        assert {row["project"] for row in csv.DictReader(download.value.path().read_text().splitlines())} == {"vision"}


@pytest.mark.parametrize("scheme, width", [("light", 1280), ("dark", 375)])
def test_every_page_is_legible_fits_the_window_and_loads_nothing_from_elsewhere(browser, site, scheme, width):
    with signed_in(browser, site, color_scheme=scheme, viewport={"width": width, "height": 800}) as page:
        asked, complaints = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: "404" in message.text or complaints.append(message.text))
        for path in PAGES:
            page.goto(site.url + path)
            assert page.evaluate(FAINT) == [], path
            assert page.evaluate("document.documentElement.scrollWidth") <= width, path
            assert page.locator("h1").count() == 1
        red = int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
        assert (red > 128) == (scheme == "light")
        assert not complaints and all(url.startswith(site.url) for url in asked)


@pytest.mark.parametrize("host", ["127.0.0.1", "splice.test"])
def test_a_page_of_another_service_on_the_same_host_can_neither_act_nor_learn_the_token(browser, site, host):
    name, url, cookies = "gpu-4_0000:13:00.0", f"http://{host}:{site.port}", []

    class Neighbour(BaseHTTPRequestHandler):
        def do_GET(self):
            cookies.append(self.headers["Cookie"])
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f'<form method=post action="{url}/devices/{name}/disable"><button>Go</button>'.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as other, signed_in(browser, site, url=url) as page:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        assert page.evaluate("document.cookie") == ""
        page.goto(f"http://{host}:{other.server_port}")
        page.get_by_role("button").click()
        expect(page.get_by_role("alert")).to_contain_text("not sent from this dashboard")
        other.shutdown()
    assert site.admin.device(name).state == "free"
    assert cookies[0] and site.token not in cookies[0]


def test_at_a_terminal_the_demo_offers_a_dashboard_with_guests_on_it(browser):
    main, terminal = pty.openpty()
    streams, said = dict.fromkeys(("stdin", "stdout", "stderr"), terminal), ""

    def wait_for(words):
        nonlocal said
        while words not in said:
            said += os.read(main, 4096).decode()

    with subprocess.Popen(["setsid", "--ctty", "--wait", *SPLICE, "demo"], **streams) as demo:
        os.close(terminal)
        try:
            wait_for("look around the dashboard")
            os.write(main, b"\n")
            wait_for("Press Enter to end")
            url, token = re.search(r"Open (\S+) .*?(splice_\S+)", said, re.S).groups()
            with signed_in(browser, None, token, url) as page:
                page.get_by_role("link", name="mig-1").click()
                expect(page.get_by_role("region", name="Topology")).to_contain_text("lab-1")
        finally:
            os.write(main, b"\n")
        assert demo.wait(60) == 0
