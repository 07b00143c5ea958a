"""Rules against repeating a run of tokens: a ban on n-grams, and the DRY penalty."""
