"""The record of a run, the words that describe it, and one renderer for each form of report."""

SCHEMA_VERSION = 1
