"""Results as tables, CSV, charts and self-contained HTML pages."""
