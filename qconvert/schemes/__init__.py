"""Number formats, schemes and scale rules: records and shape algebra, with no arrays."""
