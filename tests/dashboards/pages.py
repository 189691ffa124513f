"""Writing a report, and reading it in a browser."""

from calibrant.dashboards.page import write_page
from calibrant.dashboards.report import build_report
from calibrant.storage.store import Store

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True}
# The ids of the blocks that reach past the screen's right edge.
OUT_OF_SIGHT = """[...document.querySelectorAll('main :is(td, svg, pre, p, input), select')]
    .filter(e => e.getBoundingClientRect().right > innerWidth).map(e => e.closest('article, form').id)"""


def page_of(store, path, **options):
    write_page(path, build_report(Store(store), **options))
    return path


def settled(page):
    page.wait_for_selector("main[aria-busy=false]", timeout=120_000)
    return page


def choose(page, name, value):
    page.select_option(f"#filters [name={name}]", value)
    settled(page)


def rows_of(page, block):
    return page.locator(f"#{block} tbody tr").evaluate_all(
        "rows => rows.map(row => Object.fromEntries([...row.cells].map(c => [c.dataset.heading, c.textContent])))"
    )
