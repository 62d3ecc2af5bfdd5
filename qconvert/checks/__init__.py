"""Every finding, by what it looks at: files and config, completeness, values."""
