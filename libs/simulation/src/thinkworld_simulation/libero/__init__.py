"""LIBERO and LIBERO-PRO: a Franka arm, four suites of ten tasks, and fifty start states for each."""
