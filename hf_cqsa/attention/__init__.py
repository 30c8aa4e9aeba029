"""Exact attention under a memory budget: quorums, planner, executor and the "cqsa" interface."""
