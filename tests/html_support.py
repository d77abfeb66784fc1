"""Parses the HTML reports for tests."""

from html.parser import HTMLParser


class ParsedPage(HTMLParser):
    """`references` holds the value of each attribute that could load a resource or run a script."""

    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.references = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        for name, value in attributes:
            if name.endswith(("href", "src")) or name.startswith("on"):
                self.references.append(value)

    def handle_data(self, data):
        self.text += data
