"""The record of a run, its gates, and one renderer for each kind of report."""

SCHEMA_VERSION = 1
