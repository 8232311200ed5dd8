from tests.review.browsers import chromium, firefox, open_tab, playwright  # noqa: F401
