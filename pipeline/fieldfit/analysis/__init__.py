"""Analysis of a store: rankings, queries, scores, figures and the report."""
