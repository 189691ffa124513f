from contextlib import contextmanager

import pytest
from helpers import built_once
from pages import page_of, settled


@pytest.fixture(scope="module")
def chromium(browser):
    """One for a file of tests. A longer life would leave Playwright's event loop running under Prefect's tests."""
    with browser() as page:
        yield page.context.browser


@pytest.fixture(scope="session")
def busy_report(tmp_path_factory, busy_store):
    def build(folder):
        page_of(busy_store, folder / "report.html")

    return built_once(tmp_path_factory, "report", build)[0] / "report.html"


@pytest.fixture
def opened(chromium):
    """Opens a report offline. Whatever is done on it, it may not complain, run users' text or ask for anything."""

    @contextmanager
    def page_at(report, address="", **options):
        with chromium.new_context(offline=True, **options) as context:
            page, complaints, requests = context.new_page(), [], set()
            page.set_default_timeout(120_000)
            page.on("console", lambda message: complaints.append(message.text))
            page.on("pageerror", lambda error: complaints.append(error))
            page.on("request", lambda request: requests.add(request.url))
            page.goto(report.as_uri() + address)
            yield settled(page)
            assert page.evaluate("window.hacked") is None
            assert not complaints and len(requests) == 1

    return page_at
