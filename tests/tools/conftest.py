from tests.review.browsers import chromium, open_tab, playwright  # noqa: F401
