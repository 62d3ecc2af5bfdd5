"""SGLang: how it matches a config's lists, its rules, its tables and its runner."""
