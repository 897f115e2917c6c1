"""The HTML report: where its contents come from, and how they are drawn."""
