"""The chat page, in Chromium, against a real server."""

import json
import shutil
import urllib.request

import pytest
from generation import tiny
from serve import samples

from lazulite.serve import Server

KEY = "the-key-of-this-test"
HOSTILE = '<img src="x" onerror="document.title=1"><script>document.title=2</script>'
REPLY = [
    *("<think>", "Hm <b>", "</think>", "# Plan\n", "Some **bold** and `a<b`.\n\n", "1. one\n"),
    *("   - inner\n2. two\n\n", "```py\nif a < b:\n", "    **c**\n```\n", HOSTILE),
    "\n[safe](https://example.com/) [bad](javascript:alert(1)) ![seen](https://example.com/p.png)",
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    samples.write_scripted(folder / "writer", REPLY)
    tiny.write_model(folder / "endless", max_position_embeddings=100_000)
    tiny.write_json(folder / "endless/generation_config.json", {"min_new_tokens": 90_000})
    models = {name: folder / name for name in ("writer", "endless")}
    with Server(models, port=0, api_key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def browser(reference):
    webdriver = reference("selenium.webdriver")
    driver = shutil.which("chromedriver")
    assert driver, "The test needs Chromium and its chromedriver."
    options = webdriver.ChromeOptions()
    flags = "headless", "no-sandbox", "disable-dev-shm-usage", "window-size=1100,800"
    # It can find no host but the server.
    for flag in (*flags, "host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


class Page:
    def __init__(self, browser, waiting):
        self.browser, self._waiting = browser, waiting

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def one(self, selector):
        (found,) = self.until(lambda: self.all(selector))
        return found

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.browser.execute_script(script, selector)

    def until(self, condition):
        return self._waiting.until(lambda _: condition())

    def set(self, **fields):
        self.one("#show-settings").click()
        for name, value in fields.items():
            self.one(f"#settings [name={name}]").clear()
            self.one(f"#settings [name={name}]").send_keys(value)
        self.one("#close-settings").click()

    def ask(self, text):
        self.one("#prompt").send_keys(text, "\n")
        self.until(self.one("#send").is_displayed)


@pytest.fixture
def page(browser, site, reference):
    waiting = reference("selenium.webdriver.support.wait").WebDriverWait(browser, 60, 0.02)
    page = Page(browser, waiting)
    browser.get(site.url)
    # With no key, the page opens its settings by itself.
    page.one("dialog[open] #api-key").send_keys(KEY, "\n")
    page.until(lambda: page.texts("#model option") == ["writer", "endless"])
    yield page
    browser.execute_script("localStorage.clear(); sessionStorage.clear()")


def running_requests(site):
    request = urllib.request.Request(f"{site.url}/metrics", headers={"x-api-key": KEY})
    with urllib.request.urlopen(request) as response:
        lines = response.read().decode().splitlines()
    return sum(float(x.split()[-1]) for x in lines if x.startswith("lazulite_requests_running"))


def test_a_reply_is_markdown_and_never_html(page, site):
    page.ask("<i>Hi</i>")
    assert page.texts(".user") == ["<i>Hi</i>"]
    assert page.texts("details") == ["ReasoningHm <b>"]
    assert page.texts(".content :is(h2, strong, p code)") == ["Plan", "bold", "a<b"]
    assert page.texts("ol > li > p") == ["one", "two"] and page.texts("ol ul") == ["inner"]
    assert page.texts("pre") == ["if a < b:\n    **c**"]
    assert HOSTILE in page.texts(".content")[0] and page.texts("article a") == ["safe", "seen"]
    assert not page.all("article :is(img, script, b, i)") and page.browser.title == "Lazulite"
    assert f"writer · {len(REPLY) + 1} tokens" in page.texts("footer")[0]
    assert "tokens/s" in page.texts("footer")[0]
    fetched = page.browser.execute_script("return performance.getEntriesByType('resource')")
    assert all(entry["name"].startswith(site.url) for entry in fetched)


def test_a_reply_streams_and_stop_frees_the_server(page, site):
    page.one("#model [value=endless]").click()
    page.one("#prompt").send_keys("Go", "\n")
    early = page.until(lambda: "".join(page.texts(".content")))
    page.until(lambda: page.texts(".content") != [early])
    assert running_requests(site) == 1
    page.one("#stop").click()
    page.until(lambda: "stopped" in page.texts("footer")[0] and not running_requests(site))


def test_settings_and_conversations_outlast_the_page(page):
    page.set(max_tokens="4", system="Be brief.")
    page.ask("First")
    assert "4 tokens" in page.texts("footer")[0] and "cut off" in page.texts("footer")[0]
    page.one("#new-chat").click()
    page.ask("Second")
    page.browser.refresh()
    page.until(lambda: page.texts("#model option"))
    assert page.texts("#history .title") == ["Second", "First"] and not page.all("article")
    assert page.one("[name=system]").get_property("value") == "Be brief."
    assert KEY not in json.dumps(page.browser.execute_script("return {...localStorage}"))

    page.all("#history .title")[1].click()
    page.ask("More")
    assert page.texts(".user") == ["First", "More"] and len(page.all(".assistant")) == 2
    page.one("[aria-current] [aria-label]").click()
    page.browser.switch_to.alert.accept()
    page.until(lambda: page.texts("#history .title") == ["Second"])


def test_a_refused_message_stays_in_the_box(page):
    long = "é" * 5000
    page.browser.execute_script("document.getElementById('prompt').value = arguments[0]", long)
    page.ask("")
    assert "context" in page.one("#error").text
    assert page.one("#prompt").get_property("value") == long and not page.all("article")


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("2 * 3 * 4, snake_case_name, \\*a\\*", "<p>2 * 3 * 4, snake_case_name, *a*</p>"),
        ("*a* **b *c*** ~~d~~", "<p><em>a</em> <strong>b <em>c</em></strong> <del>d</del></p>"),
        ("> a\n> - b\n\n---", "<blockquote><p>a</p><ul><li><p>b</p></li></ul></blockquote><hr>"),
        (
            "a|b\n-|-\n1|2\\|3",
            "<table><tr><th>a</th><th>b</th></tr><tr><td>1</td><td>2|3</td></tr></table>",
        ),
        ("7. a\n7. b", '<ol><li value="7"><p>a</p></li><li value="7"><p>b</p></li></ol>'),
    ],
)
def test_markdown(browser, site, text, html):
    if not browser.current_url.startswith(site.url):
        browser.get(site.url)
    script = """return import("./markdown.js").then(({ markdown }) =>
        markdown(arguments[0]).map((block) => block.outerHTML).join(""))"""
    assert browser.execute_script(script, text).replace(' dir="auto"', "") == html
