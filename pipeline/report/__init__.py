"""Presents results: report.html, the summary, a sweep's table and the diagnosis of a failure."""
