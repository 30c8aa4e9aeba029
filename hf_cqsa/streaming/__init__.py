"""Whole models, segment by segment, within a memory cap."""
